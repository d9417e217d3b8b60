"""The default object classes and predicates of the models that are shipped with this package.

The lists have no synonyms, which would split the score of one box or one pair of objects.
"""


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


DEFAULT_OBJECTS = _split_names(
    """
    person, shirt, jacket, dress, pants, shorts, skirt, hat, helmet, glasses, tie, scarf, glove, shoe, watch,
    backpack, handbag, suitcase, umbrella,
    dog, cat, horse, cow, sheep, elephant, bear, zebra, giraffe, bird, fish, monkey, rabbit,
    car, bus, truck, train, motorcycle, bicycle, airplane, boat, stroller, wheel,
    building, tower, bridge, street, sidewalk, fence, bench, traffic light, sign, street lamp, fire hydrant,
    parking meter, flag, statue, trash can, tent, sky, mountain, tree, bush, grass, flower, rock,
    table, chair, sofa, bed, shelf, cabinet, counter, door, window, curtain, mirror, lamp, pillow, blanket,
    rug, painting, clock, vase, potted plant, candle, basket, box, book, paper, pen, scissors, teddy bear,
    sink, toilet, bathtub, towel, toothbrush, refrigerator, oven, microwave,
    television, monitor, laptop, keyboard, computer mouse, phone, camera, remote control, microphone,
    plate, bowl, cup, wine glass, bottle, pot, fork, knife, spoon,
    pizza, sandwich, hot dog, bread, cake, donut, apple, banana, orange, broccoli, carrot,
    ball, frisbee, kite, skateboard, surfboard, snowboard, skis, tennis racket, baseball bat, guitar
    """
)
# For the default model. Regions such as water or a floor reach a threshold only with its calibrated scores.
VISUAL_OBJECTS = DEFAULT_OBJECTS + _split_names(
    "water, snow, sand, floor, wall, pole, stove, runway, railroad track, food, tray"
)
DEFAULT_PREDICATES = _split_names(
    """
    on, in, under, above, behind, in front of, next to, attached to, leaning on, parked on,
    has, wearing, holding, riding, sitting on, standing on, lying on, walking on,
    eating, using, reading, looking at, playing with, kicking, hitting, flying, talking on
    """
)
# For the default model, which uses image features. This list adds verbs that class names and boxes alone
# cannot distinguish. It omits "above", which would relate the sky to every object, and "looking at", which is
# often a false positive.
VISUAL_PREDICATES = _split_names(
    """
    on, in, under, behind, in front of, next to, attached to, leaning on, parked on,
    has, wearing, holding, riding, sitting on, standing on, lying on, walking on,
    eating, using, reading, playing with, kicking, hitting, flying, talking on,
    carrying, throwing, catching, cutting, drinking from, working on,
    surfing on, skateboarding on, skiing on, snowboarding on, sitting at, hanging on, flying in
    """
)
