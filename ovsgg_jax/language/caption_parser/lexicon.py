"""The word lists of the caption parser."""

import re

from ovsgg_jax.language.predicates import parse_word_set, to_present_participle


def _parse_phrase_set(text: str) -> frozenset[str]:
    return frozenset(phrase.strip() for phrase in text.split(","))


def _parse_verb_set(text: str) -> frozenset[str]:
    return frozenset(map(to_present_participle, text.split()))


# All nouns are singular.
PEOPLE = parse_word_set(
    "adult athlete baby batter biker boy catcher chef child couple crowd cyclist driver family female "
    "gentleman girl guy kid lady male man officer passenger pedestrian person pitcher player rider "
    "skateboarder skater skier snowboarder soldier spectator student surfer teenager toddler umpire woman "
    "worker bride groom mother father mom dad son daughter farmer waiter waitress tourist vendor"
)
ANIMALS = parse_word_set(
    "animal bear bird cat cattle cow dog elephant giraffe horse kitten puppy sheep zebra"
)
ANIMATE_NOUNS = PEOPLE | ANIMALS
CLOTHES = parse_word_set(
    "apron attire bandana beanie bikini blazer blouse boot cap clothes clothing coat costume dress gear "
    "glasses glove goggles gown hat helmet hoodie jacket jeans jersey outfit pajamas pants robe sandal scarf "
    "shirt shoe shorts skirt sneaker sock suit sunglasses sweater sweatshirt t-shirt tie top trousers tshirt "
    "uniform vest wetsuit"
)
BODY_PARTS = parse_word_set(
    "arm back beard eye face finger foot hair hand head lap leg mouth neck paw shoulder trunk wrist"
)
# These locate the entire scene, so "a man eating a pizza in a kitchen" gives (man, in, kitchen).
SCENE_LOCATIONS = parse_word_set(
    "area bathroom beach bed bedroom city court desert dirt enclosure field floor forest grass ground hill "
    "kitchen lake lot mountain ocean office park path ramp restaurant river road room sand sea sidewalk "
    "slope snow stadium street trail water wave woods yard zoo"
)
SURFACES = parse_word_set("counter desk plate shelf table tray")
# These are dropped before "of": "a group of boys" becomes "boys".
PARTITIVES = parse_word_set(
    "amount area array assortment batch bit body bouquet bunch bundle chunk close-up closeup clump cluster "
    "collection couple crowd display fleet flock group grove half handful herd image kind layer line load "
    "loaf lot mix mixture number pack pair part patch perspective photo photograph picture piece pile plenty "
    "portion range roll row scene section selection series set shot slice sort stack stretch strip swarm "
    "team trio tuft type variety view"
)
# "A bowl of soup" gives (soup, in, bowl).
CONTAINER_PREPOSITIONS = dict.fromkeys(parse_word_set("plate platter rack shelf tray"), "on") | dict.fromkeys(
    parse_word_set(
        "bag basket bin bottle bowl box bucket can carton case container crate cup dish field glass jar "
        "lunchbox mug pan pot skillet tub vase"
    ),
    "in",
)
# These can contain other containers: "a shelf of plates, cups and bowls".
STORAGE_CONTAINERS = parse_word_set("bin box crate rack shelf tray")
# In a list after "a plate of", these are beside the container and are not its contents.
TABLEWARE = parse_word_set("chopstick cutlery fork knife napkin silverware spoon utensil")
DRINKS = parse_word_set("beer champagne coffee cream ice juice lemonade milk soda tea water wine")
# In "a painting of a cat and a dog", both are depicted.
DEPICTIONS = parse_word_set("drawing illustration mural painting portrait poster sculpture statue")
# These have no bounding box.
ABSTRACT_NOUNS = parse_word_set(
    "afternoon air angle area back background center close-up closeup color day daytime direction distance "
    "dusk evening foreground front group image left midair middle morning night other photo photograph rain "
    "right scene side something summer thing time top trick type view way winter"
)
COLORS = parse_word_set("beige black blue brown gray green grey maroon pink purple red tan teal white yellow")
PLURAL_ONLY_NOUNS = parse_word_set(
    "binoculars clothes glasses goggles headphones jeans pajamas pants scissors shorts stairs sunglasses "
    "trousers woods"
)
# Before a noun these are attributes, and are not part of the class name.
ATTRIBUTES = COLORS | parse_word_set(
    "aluminum bamboo blond blonde brick bronze cardboard cement ceramic chrome color colored concrete cotton "
    "cream denim dirt female glass gold granite grassy gravel iron khaki leafy leather male marble metal "
    "navy orange paper plaid plastic porcelain rock round rubber sandy silver size sleeve snowy square steel "
    "stone straw stripe style tile vintage wicker wire wood wool"
)
# Class names whose first word is not a noun, or is in ATTRIBUTES.
COMPOUND_NOUNS = _parse_phrase_set(
    "hot dog, polar bear, cutting board, living room, dining room, dining table, remote control, bathing "
    "suit, wet suit, stop sign, parking lot, parking meter, french fries, paper towel, orange juice, stuffed "
    "animal, cell phone, tank top, frying pan, steering wheel, swimming pool, double decker, teddy bear"
)
# These nouns are often tagged as verbs or adjectives.
MISTAGGED_NOUNS = parse_word_set(
    "awning bear building ceiling clothing drawing dressing frisbee frosting giraffe hydrant icing lettering "
    "microwave oven painting railing salad siding sink skateboard surfboard toilet topping writing"
)
# These verbs are often tagged as nouns.
MISTAGGED_VERBS = _parse_verb_set(
    "carry catch chase cover cross cut drink drive eat feed float fly graze grow hang hit hold jump kick lay "
    "lean lie line look pass perch play pose pull push reach read rest ride run sit skate ski sleep stand "
    "surf surround swim swing talk throw touch travel use wait walk watch wear wind"
)
# "A hill covered in snow" gives (snow, covering, hill).
COVERING_VERBS = _parse_verb_set("cover surround border")
# These are dropped before a preposition: "a cup placed on a table" gives (cup, on, table).
LIGHT_VERBS = parse_word_set("displayed located pictured placed positioned seen set setting shown situated")
# After these, "by" means "beside", except in a progressive passive: "being tied by a man".
PLACEMENT_VERBS = (LIGHT_VERBS - {"set"}) | parse_word_set(
    "anchored chained crouched curled docked gathered huddled hung laid leaned lined locked moored mounted "
    "nestled perched piled planted propped seated sprawled stacked stationed stored tethered tied"
)
PROGRESSIVE_AUXILIARIES = parse_word_set("being get gets getting got")
# These past participles are often tagged as present-tense verbs, nouns or adjectives.
UNINFLECTED_PARTICIPLES = parse_word_set("cast cut hit hurt pet put read set shut split spread")

PREPOSITIONS = _parse_phrase_set(
    "next to, close to, adjacent to, out of, inside of, outside of, off of, away from, ahead of, full of, "
    "across from, along side, along side of, in between, opposite of, left of, right of, made of, up "
    "against, atop, alongside, beside, near, nearby, underneath, beneath, inside, outside, behind, above, "
    "below"
)
# As in "on the far side of".
SIDES = parse_word_set(
    "back base bottom center corner edge end ends front left middle rear right side sides surface tip top"
)
LEFT_OR_RIGHT_PATTERN = re.compile(
    r"(?:(?:far|upper|lower) )?(?P<side>left|right)(?:(?:[ -]?hand)?[ -]sides?)?"
)
POSSESSIVES = parse_word_set("her his its their")
NEGATIONS = parse_word_set("n't no not without")
NOUN_BY_PRONOUN = {"he": "man", "she": "woman", "someone": "person"}
# These attach to the subject of the clause: "a man holding a kite next to a tree".
SUBJECT_LOCATION_PREPOSITIONS = _parse_phrase_set(
    "next to, near, beside, by, in front of, behind, under, with"
)
CANONICAL_PREPOSITIONS = {
    "left of": "to the left of",
    "right of": "to the right of",
    "inside of": "inside",
    "outside of": "outside",
    "off of": "off",
    "up against": "against",
    "atop": "on top of",
    "along side": "alongside",
    "along side of": "alongside",
    "in between": "between",
    "nearby": "near",
    "underneath": "under",
    "beneath": "under",
    "below": "under",
    "upon": "on",
    "onto": "on",
}
