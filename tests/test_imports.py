"""The package's import graph is layered and acyclic."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "ovsgg_jax"
# A package may import only packages of later layers.
LAYERS = (
    "cli tables main __init__",
    "methods prediction_pipeline pseudo_labels text_augmentation",
    "training",
    "export",
    "inference",
    "detectors visualization",
    "datasets weights",
    "evaluation language",
    "models",
    "ops compilation",
    "storage",
    "graphs",
    "choices extras registry",
    "errors export.runtime",  # The export runtime is bundled into archives, and needs only JAX.
)
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
# `SceneGraph.draw` is public, and imports the drawing code when it is called.
ALLOWED_EXCEPTIONS = {("graphs.scene_graph", "visualization.drawing")}


def iterate_imported_names(node):
    """Yields every import that can run, including those inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imported_names(child)


def read_import_edges():
    """Returns (importing module, imported module) pairs, named relative to the package."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    edges = set()
    for module, path in paths.items():
        for name in iterate_imported_names(ast.parse(path.read_bytes())):
            if name.startswith("ovsgg_jax."):
                name = name.removeprefix("ovsgg_jax.")
                edges.add((module, name if name in paths else name.rpartition(".")[0] or "__init__"))
    return edges


def get_package_name(module):
    return "export.runtime" if module.startswith("export.runtime") else module.split(".")[0]


def test_imports_follow_layer_order():
    violations = set()
    for edge in read_import_edges():
        source, target = map(get_package_name, edge)
        if source != target and LAYER_INDICES[target] <= LAYER_INDICES[source]:
            violations.add(edge)
    assert violations == ALLOWED_EXCEPTIONS


def test_imports_have_no_module_cycle():
    sorter = graphlib.TopologicalSorter()
    for source, target in read_import_edges() - ALLOWED_EXCEPTIONS:
        sorter.add(source, target)
    assert len(list(sorter.static_order())) > 100  # A cycle raises graphlib.CycleError.
