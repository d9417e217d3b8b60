"""The trainer that all methods share. Each method implements `recipe.Recipe`."""
