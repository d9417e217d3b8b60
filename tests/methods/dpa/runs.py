"""The arguments and the text data of short DPA-SGG training runs.

A text scene is a generated description of an image, with its triplets. Stage 2 trains on those.
"""

from ovsgg_jax.datasets.scenes import Scenes, TextScene, TextTriplet, write_scenes


def write_text_scenes(directory, novel_names_known=False, novel_predicates=("below",)):
    predicates = ["above", "left of", "below", "not in the data"]
    triplets = [
        TextTriplet("red circle", predicate, "green square", f"one {predicate}", "another", (), ())
        for predicate in predicates
    ]
    scenes = [TextScene(f"a circle {triplet.predicate} a square", (), (triplet,)) for triplet in triplets]
    write_scenes(directory, Scenes(scenes, "another tokenizer", novel_names_known, novel_predicates))
    return directory


def build_arguments(data_directory, workdir, *overrides):
    """Returns the arguments of a run with four steps on images and four on text."""
    defaults = [
        f"data.{name}={data_directory}/small-{name}.jsonl" for name in ("train", "validation", "test")
    ]
    defaults += [f"data.augmentation={data_directory / 'text'}"]
    defaults += ["steps=4", "text.steps=4", "log_every=1", "checkpoint_every=3"]
    flags = [f"--config.{override}" for override in (*defaults, *overrides)]
    return ["--config=dpa:tiny", f"--workdir={workdir}", *flags]
