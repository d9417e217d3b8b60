"""Builds text-only training scenes: generates or reads texts, aligns their triplets, describes entities.

A scene is a short text with its triplets, which DPA-SGG trains on instead of an image. Aligning maps the
words of a triplet to the nearest class names. Forbidden names are the novel predicates, unless
`allow_novel_names` is set.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ovsgg_jax.datasets.scenes import TextScene, TextTriplet
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Triplet, normalize_name
from ovsgg_jax.language.llm_client import LlmClient
from ovsgg_jax.language.parsing import parse_captions
from ovsgg_jax.language.triplet_extraction import extract_triplets
from ovsgg_jax.text_augmentation import prompts
from ovsgg_jax.text_augmentation.alignment import NovelPredicateMatcher, VocabularyAligner, match_voice
from ovsgg_jax.text_augmentation.sampling import compute_quotas, sample_scene_specs, select_existing_scenes
from ovsgg_jax.text_augmentation.texts import ATTRIBUTE_PREDICATE, SceneText
from ovsgg_jax.text_augmentation.vocabulary import TrainingVocabulary

_MAX_DESCRIBED_TRIPLETS = 8  # per scene, which bounds the number of requests
_OVER_QUOTA = "exceed the quotas or the budget"


@dataclass(frozen=True)
class AugmentationConfig:
    """The options of `ovsgg augment`.

    Attributes:
        gamma: A triplet that occurs f times gets a quota of gamma / f scenes.
        delta: A word is aligned to a class name if their WordNet distance is below this threshold.
        budget: The maximum number of scenes, or None for no limit.
        allow_novel_names: Whether texts and labels may contain novel predicates.
        seed: Seeds the sampling of scenes.
    """

    gamma: float
    delta: float
    budget: int | None
    allow_novel_names: bool
    seed: int


class _LabeledScene(NamedTuple):
    scene: SceneText
    labels: dict[Triplet, Triplet]  # maps each triplet of class names to its surface form in the text


class AugmentationPipeline:
    """One run of `ovsgg augment`. Construction sends no request.

    Args:
        vocabulary: The class names and triplet frequencies of the training data.
        config: The sampling and alignment options.
        llm_client: Generates the scenes, triplets and descriptions that `user_texts` do not supply.
        user_texts: The scenes to use. If empty, `llm_client` generates them.

    Attributes:
        scene_counts: The number of scenes with each outcome. The keys are lines of the printed summary.
        triplet_counts: The same for extracted triplets.
        description_counts: The number of description pairs from each source.

    Raises:
        InputError: If there are no `user_texts` and every quota is 0.
    """

    def __init__(
        self,
        vocabulary: TrainingVocabulary,
        config: AugmentationConfig,
        llm_client: LlmClient | None,
        user_texts: Sequence[SceneText],
    ) -> None:
        self.vocabulary = vocabulary
        self.llm_client = llm_client
        self.scene_counts: Counter[str] = Counter()
        self.triplet_counts: Counter[str] = Counter()
        self.description_counts: Counter[str] = Counter()
        self._config = config
        self._forbidden_names = () if config.allow_novel_names else vocabulary.novel_predicates
        self._novel_matcher = NovelPredicateMatcher(vocabulary)
        self._aligner = VocabularyAligner(vocabulary, config.delta)
        quotas = {} if user_texts else compute_quotas(vocabulary, config.gamma, config.allow_novel_names)
        self._scene_specs = sample_scene_specs(quotas, config.budget, config.seed)
        if not (user_texts or self._scene_specs):
            raise InputError(f"--gamma {config.gamma:g} gives every triplet a quota of 0 scenes; increase it")
        self._user_texts = self._limit_to_budget(self._filter_texts(user_texts))

    def count_max_requests(self) -> dict[str, int]:
        """Returns an upper bound on the requests of each step. Later steps depend on earlier replies."""
        spec_count = len(self._scene_specs)
        scene_count = spec_count + len(self._user_texts)
        return {
            "scenes": spec_count,
            "triplets": spec_count + sum(scene.triplets is None for scene in self._user_texts),
            "descriptions": _MAX_DESCRIBED_TRIPLETS * min(scene_count, self._config.budget or scene_count),
        }

    def build_scenes(self) -> list[TextScene]:
        """Runs all steps, and returns scenes without tokens. `tokenize_scenes` adds those."""
        texts = self._filter_texts(self._generate_texts()) if self._scene_specs else self._user_texts
        texts = self._extract_missing_triplets(texts)
        labeled_scenes = [
            _LabeledScene(scene, labels) for scene in texts if (labels := self._align_scene(scene))
        ]
        self.scene_counts["have no aligned triplet"] += len(texts) - len(labeled_scenes)
        if self._user_texts:
            config, triplets = self._config, [list(labels) for _, labels in labeled_scenes]
            indices = select_existing_scenes(
                triplets, self.vocabulary, config.gamma, config.budget, config.seed
            )
            self.scene_counts[_OVER_QUOTA] += len(labeled_scenes) - len(indices)
            labeled_scenes = [labeled_scenes[index] for index in indices]
        self.scene_counts["kept"] += len(labeled_scenes)
        return self._add_descriptions(labeled_scenes)

    def _generate_texts(self) -> list[SceneText]:
        assert self.llm_client is not None
        objects = self.vocabulary.objects
        specs = {
            prompts.build_scene_request(spec, objects, self._forbidden_names): spec
            for spec in self._scene_specs
        }
        replies = self.llm_client.complete_requests(
            list(specs),
            lambda request, reply: prompts.parse_scene_reply(reply, specs[request], objects),
            "scenes",
        )
        self.scene_counts["have no usable reply"] += replies.count(None)
        return [
            SceneText(reply, prompt_triplet=spec.triplet if spec.triplet[0] else None)
            for spec, reply in zip(specs.values(), replies, strict=True)
            if reply is not None
        ]

    def _filter_texts(self, texts: Sequence[SceneText]) -> list[SceneText]:
        """Removes duplicates, and texts that mention a forbidden predicate."""
        unique_texts: dict[tuple[str, Triplet | None], SceneText] = {}
        for scene in texts:
            unique_texts.setdefault((normalize_name(scene.text), scene.prompt_triplet), scene)
        allowed_texts = [scene for scene in unique_texts.values() if not self._has_forbidden_name(scene.text)]
        self.scene_counts["are duplicates"] += len(texts) - len(unique_texts)
        self.scene_counts["mention a novel predicate"] += len(unique_texts) - len(allowed_texts)
        return allowed_texts

    def _has_forbidden_name(self, text: str) -> bool:
        return bool(self._forbidden_names) and self._novel_matcher.has_novel_predicate(text)

    def _limit_to_budget(self, texts: list[SceneText]) -> list[SceneText]:
        """Subsamples the texts whose triplets would cost an LLM request each."""
        budget = self._config.budget
        if self.llm_client is None or budget is None:
            return texts
        unparsed_texts = [scene for scene in texts if scene.triplets is None]
        random.Random(self._config.seed).shuffle(unparsed_texts)
        self.scene_counts[_OVER_QUOTA] += len(unparsed_texts[budget:])
        return [scene for scene in texts if scene.triplets is not None] + unparsed_texts[:budget]

    def _extract_missing_triplets(self, texts: Sequence[SceneText]) -> list[SceneText]:
        unparsed_texts = [scene.text for scene in texts if scene.triplets is None]
        if not unparsed_texts:
            return list(texts)
        results = (
            extract_triplets(self.llm_client, unparsed_texts)
            if self.llm_client
            else parse_captions(unparsed_texts)
        )
        extracted_triplets = (tuple(triplets or ()) for triplets in results)
        return [
            replace(scene, triplets=next(extracted_triplets)) if scene.triplets is None else scene
            for scene in texts
        ]

    def _align_scene(self, scene: SceneText) -> dict[Triplet, Triplet]:
        labels = {scene.prompt_triplet: scene.prompt_triplet} if scene.prompt_triplet else {}
        for triplet in scene.triplets or ():
            if triplet[1] != ATTRIBUTE_PREDICATE:
                outcome = self._add_aligned_triplet(triplet, labels)
                self.triplet_counts[outcome] += 1
        return labels

    def _add_aligned_triplet(self, triplet: Triplet, labels: dict[Triplet, Triplet]) -> str:
        """Adds `triplet` to `labels` if it can be aligned, and returns its key in `triplet_counts`."""
        predicate = self._aligner.align_predicate(triplet[1])
        if predicate is None:
            return "have no predicate within delta"
        if predicate in self._forbidden_names:
            return "align to a novel predicate"
        triplet = match_voice(triplet, predicate)
        subject = self._aligner.align_object(triplet[0])
        object_ = subject and self._aligner.align_object(triplet[2])
        if not subject or not object_:
            return "have no subject or object within delta"
        labels.setdefault((subject, predicate, object_), triplet)
        return "kept"

    def _add_descriptions(self, labeled_scenes: Sequence[_LabeledScene]) -> list[TextScene]:
        generated_descriptions = self._generate_descriptions(labeled_scenes) if self.llm_client else {}

        def describe_triplet(scene: SceneText, label: Triplet, surface_form: Triplet) -> TextTriplet:
            if descriptions := generated_descriptions.get((scene.text, surface_form)):
                self.description_counts["from the language model"] += 1
                return TextTriplet(*label, *descriptions, (), ())
            self.description_counts["from the scene text"] += 1
            subject_text = self._build_fallback_description(surface_form[0], scene)
            object_text = self._build_fallback_description(surface_form[2], scene)
            return TextTriplet(*label, subject_text, object_text, (), ())

        return [
            TextScene(scene.text, (), tuple(describe_triplet(scene, *item) for item in labels.items()))
            for scene, labels in labeled_scenes
        ]

    def _generate_descriptions(
        self, labeled_scenes: Sequence[_LabeledScene]
    ) -> dict[tuple[str, Triplet], tuple[str, str]]:
        """Returns the usable subject and object descriptions, by scene text and triplet surface form."""
        assert self.llm_client is not None
        keys = [
            (scene.text, surface_form)
            for scene, labels in labeled_scenes
            for surface_form in list(labels.values())[:_MAX_DESCRIBED_TRIPLETS]
        ]
        requests = [prompts.build_description_request(*key, self._forbidden_names) for key in keys]
        replies = self.llm_client.complete_requests(
            requests, lambda _, reply: prompts.parse_description_reply(reply), "descriptions"
        )
        return {
            key: descriptions
            for key, descriptions in zip(keys, replies, strict=True)
            if descriptions and not any(map(self._has_forbidden_name, descriptions))
        }

    def _build_fallback_description(self, name: str, scene: SceneText) -> str:
        """Returns "ENTITY: SCENE", as in "red ball: a red ball on a box". Truncation preserves the entity."""
        attributes = [
            value
            for subject, predicate, value in scene.triplets or ()
            if subject == name and predicate == ATTRIBUTE_PREDICATE
        ]
        entity = " ".join([*attributes, name])
        return scene.text if self._has_forbidden_name(entity) else f"{entity}: {scene.text}"


def tokenize_scenes(
    scenes: Sequence[TextScene], tokenize: Callable[[list[str]], list[tuple[int, ...]]]
) -> list[TextScene]:
    """Returns `scenes` with token ids. `tokenize` is called once, with all texts and descriptions."""
    texts = [scene.text for scene in scenes]
    for scene in scenes:
        texts += [text for triplet in scene.triplets for text in (triplet.subject_text, triplet.object_text)]
    tokens = dict(zip(texts, tokenize(texts), strict=True))

    def add_tokens(triplet: TextTriplet) -> TextTriplet:
        subject_tokens, object_tokens = tokens[triplet.subject_text], tokens[triplet.object_text]
        return replace(triplet, subject_tokens=subject_tokens, object_tokens=object_tokens)

    return [
        TextScene(scene.text, tokens[scene.text], tuple(map(add_tokens, scene.triplets))) for scene in scenes
    ]
