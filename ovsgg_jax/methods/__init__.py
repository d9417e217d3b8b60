"""One package for each scene graph generation method. `ovsgg_jax.registry` lists them."""
