"""Common English predicates, for distilling a teacher that does not record its trained predicates."""

_PREPOSITIONS = """
    on, in, with, of, at, near, next to, by, behind, under, over, above, in front of, on top of, for, from,
    to, beside, inside, around, along, against, across, through, below, between, outside, into, onto, down,
    up, off, beneath, underneath, among, toward, past, alongside, atop, beyond, within, out of, close to,
    far from, left of, right of, opposite, in the middle of, on the side of, at the edge of, on the back of,
    full of
"""
# Each verb's lemma, as caption parsers give it, its participle, and its frequent prepositions.
_VERBS = """
    have having; hold holding; sit sitting on in at by; stand standing on in by behind; wear wearing;
    ride riding on in; look looking at through; walk walking on in along with; lie lying on in;
    lay laying on; play playing with in; eat eating from; carry carrying; cover covered in with;
    park parked on in by; fly flying in over; fill filled with; hang hanging on from over; use using;
    watch watching; drive driving on; pull pulling; push pushing; lean leaning on against;
    attach attached to; mount mounted on; top topped with; surround surrounded by; make made of;
    grow growing on in; graze grazing in on; swing swinging; hit hitting; throw throwing; catch catching;
    cut cutting; talk talking on to; read reading; drink drinking from; rest resting on; sleep sleeping on;
    run running on; jump jumping over; cross crossing; touch touching; feed feeding; kick kicking;
    face facing; contain containing; show showing; perch perched on; float floating in on; swim swimming in;
    travel traveling on; wait waiting for at; work working on at; paint painted on; print printed on;
    write written on; place placed on; stack stacked on; tie tied to; reach reaching for; point pointing at;
    hug hugging; follow following; climb climbing; pour pouring; cook cooking; serve serving; open opening;
    wash washing; support supporting; reflect reflected in
"""


def list_common_predicates() -> tuple[str, ...]:
    """Returns the predicates in approximately descending order of frequency."""
    verbs = [
        f"{form} {preposition}".strip()
        for lemma, participle, *prepositions in map(str.split, _VERBS.split(";"))
        for preposition in ("", *prepositions)
        for form in (lemma, participle)
    ]
    return (*(name.strip() for name in _PREPOSITIONS.split(",")), *verbs)
