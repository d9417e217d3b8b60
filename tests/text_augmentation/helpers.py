"""Training data, command lines and a fake language model for the tests of `ovsgg augment`.

`--towers` names the image and text encoders. A triplet that occurs f times gets `--gamma` / f texts.
"""

import re

from ovsgg_jax.graphs import Node, Relation, SceneGraph, write_graphs

OBJECT_NAMES = ("man", "horse", "hat", "dog")
BASE_RELATIONS = [Relation(0, "riding", 1)] * 4 + [Relation(0, "wearing", 2)]
NOVEL_RELATIONS = [Relation(3, "under", 1)]
_STEPS_BY_FIRST_WORD = {"Describe": "scene", "List": "triplets", "Say": "descriptions"}


def write_training_graph(relations):
    """Writes train.jsonl, with one graph that has `relations` between `OBJECT_NAMES`."""
    nodes = tuple(Node(name, (0, 0, 9, 9)) for name in OBJECT_NAMES)
    write_graphs("train.jsonl", [SceneGraph("absent.jpg", 9, 9, nodes, tuple(relations))])


def build_command(*options, server=None, output="out", split_options=("--novel-predicates", "under")):
    """Returns the arguments of `ovsgg augment` on train.jsonl. `options` override the defaults."""
    command = ["augment", "train.jsonl", "--towers=random", "--gamma=4", f"--out={output}", *split_options]
    if server:
        command += [f"--llm-url={server.url}", "--llm-model=m", "--llm-replies=replies.sqlite"]
    return [*command, *options]


def get_pipeline_step(messages):
    """Returns the step that sent `messages`, which the system prompt identifies."""
    return _STEPS_BY_FIRST_WORD[messages[0]["content"].split()[0]]


def generate_reply(messages):
    """Returns a well-formed reply. Each of its four triplets has a different result in class matching."""
    prompt, step = messages[-1]["content"], get_pipeline_step(messages)
    if step == "triplets":
        return "(puppies, ridden by, man)\n(dog, underneath, horse)\n(dog, beside, man)\n(zorb, wears, hat)"
    subject, predicate, object_ = re.search(r"\((.*), (.*), (.*)\)", prompt).groups()
    if step == "descriptions":
        return f"**Subject:** a calm {subject}\n**Object:** a brown {object_}"
    return f"A {subject} is {predicate} a {object_} on day {prompt.split()[-1]}.".replace("?", "dog")
