"""A reference implementation of DPA-SGG's equations in float64 NumPy, without batching.

DPA-SGG's local branch scores crops of the boxes, and its global branch the full image.
"""

import functools
import itertools

import numpy as np


def softmax(x):
    exponentials = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def compute_cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def compute_text_embedding(config, params, prefix, ids):
    """Encodes the token `ids` of one prompt. The ID -1 - k selects the learned token `prefix[k]`."""

    def apply_dense(layer_params, x):
        return x @ layer_params["kernel"] + layer_params.get("bias", 0)

    def apply_layer_norm(layer_params, x):
        stddev = np.sqrt(x.var(axis=-1, keepdims=True) + config.transformer.epsilon)
        return (x - x.mean(axis=-1, keepdims=True)) / stddev * layer_params["scale"] + layer_params["bias"]

    if not config.causal:
        ids = [*ids, *[ids[-1]] * (config.max_length - len(ids))]
    token_embeddings, position_embeddings = params["words"]["embedding"], params["positions"]["embedding"]
    x = np.array([prefix[-1 - i] if i < 0 else token_embeddings[i] for i in ids], np.float64)
    x += position_embeddings[: len(ids)]
    attention_bias = np.triu(np.full((len(ids), len(ids)), -np.inf), 1) if config.causal else 0
    for layer in range(config.transformer.num_layers):
        block = params["transformer"][f"block_{layer}"]
        y = apply_layer_norm(block["attention_norm"], x)
        projections = (
            np.hsplit(apply_dense(block["attention"][name], y), config.transformer.num_heads)
            for name in ("query", "key", "value")
        )
        heads = [
            softmax(q @ k.T / np.sqrt(q.shape[1]) + attention_bias) @ v
            for q, k, v in zip(*projections, strict=True)
        ]
        x = x + apply_dense(block["attention"]["out"], np.hstack(heads))
        y = apply_dense(block["mlp"]["layer_0"], apply_layer_norm(block["mlp_norm"], x))
        x = x + apply_dense(block["mlp"]["layer_1"], y / (1 + np.exp(-1.702 * y)))
    embedding = apply_dense(params["projection"], apply_layer_norm(params["transformer"]["norm"], x[-1]))
    return embedding / np.linalg.norm(embedding)


class DpaReference:
    """DPA-SGG's scores and losses for the random CLIP, which has byte tokens and no start token.

    The symbols are the paper's: v_g, v_s and v_o are the global, subject and object image embeddings, and
    p_g and p_l the global and local scores.
    """

    def __init__(self, encoder, prefixes, predicates, temperature):
        self.encoder, self.prefixes = encoder, prefixes
        self.predicates, self.temperature = predicates, temperature
        self.embed_prompt = functools.cache(self.embed_prompt)

    def embed_prompt(self, branch, *words):
        """Equations 1, 2 and 4. If `branch` is None, the prompt has no prefix."""
        prefix = () if branch is None else self.prefixes[branch]
        ids = [-1 - k for k in range(len(prefix))] + self.encoder.tokenizer.encode("".join(words)).ids
        return compute_text_embedding(self.encoder.config.text, self.encoder.params["text"], prefix, ids)

    def compute_global_cosines(self, v_g):
        return np.array([compute_cosine(v_g, self.embed_prompt(0, name)) for name in self.predicates])

    def compute_global_scores(self, v_g):
        """p_g, equations 3 and 8."""
        return softmax(self.compute_global_cosines(v_g) / self.temperature)

    def compute_local_scores(self, v_s, subject, v_o, object_):
        """p_l, equations 5 and 13."""
        subject_cosines = [
            compute_cosine(v_s, self.embed_prompt(1, subject, name, "something")) for name in self.predicates
        ]
        object_cosines = [
            compute_cosine(v_o, self.embed_prompt(2, "something", name, object_)) for name in self.predicates
        ]
        return sum(
            softmax(np.array(cosines) / self.temperature) for cosines in (subject_cosines, object_cosines)
        )

    def compute_fused_scores(self, v_g, v_s, subject, v_o, object_, local_weight):
        """Equation 6."""
        p_l, p_g = self.compute_local_scores(v_s, subject, v_o, object_), self.compute_global_scores(v_g)
        return p_l**local_weight * p_g ** (1 - local_weight)

    def compute_name_scores(self, v_s, v_o, mean_embedding):
        """The name branch, which is not in the paper: it compares both boxes with each predicate's name."""
        names = np.array([self.embed_prompt(None, name) for name in self.predicates])
        return softmax(names @ (v_s + v_o - 2 * mean_embedding) / self.temperature)

    def compute_losses(self, examples, follow_paper_exactly):
        """Equations 14 and 15. Each example is v_g and a list of (v_s, subject, predicate, v_o, object)."""
        global_loss = local_loss = 0
        for v_g, triplets in examples:
            positives = {self.predicates.index(triplet[2]) for triplet in triplets}
            scores = (
                self.compute_global_scores(v_g)
                if follow_paper_exactly
                else 4 * self.compute_global_cosines(v_g)
            )
            for positive, negative in itertools.product(positives, set(range(len(scores))) - positives):
                global_loss += max(0, 1 + scores[negative] - scores[positive])
            for v_s, subject, predicate, v_o, object_ in triplets:
                p_l = self.compute_local_scores(v_s, subject, v_o, object_)
                local_loss -= np.log(
                    (softmax(p_l) if follow_paper_exactly else p_l / 2)[self.predicates.index(predicate)]
                )
        triplet_count = sum(len(triplets) for _, triplets in examples)
        return global_loss / triplet_count, local_loss / triplet_count
