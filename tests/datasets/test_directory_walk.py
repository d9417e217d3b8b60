from ovsgg_jax.datasets.directory_walk import walk_directory


def test_walk_directory_sorts_entries_and_skips_hidden_ones_and_link_cycles(tmp_path):
    for name in ("b/2.jpg", "b/1.jpg", "a/.hidden", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/cycle").symlink_to(tmp_path)
    (tmp_path / "c").mkdir()
    listings = [(entry.path.name, entry.file_names, entry.is_empty) for entry in walk_directory(tmp_path)]
    assert listings[1:] == [("a", [], False), ("b", ["1.jpg", "2.jpg"], False), ("c", [], True)]
