"""A logistic regression on embeddings, or on n-grams with TF-IDF. It is stored as plain arrays."""

import io
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

MAX_NGRAMS = 2**15
INVERSE_PENALTY = 30
UNSEEN_SCORE = -30
"""The logit of a class that no training row had."""

Features = Any
"""One row for each text: an array of embeddings, or a sparse array of n-gram counts."""


@dataclass
class Classifier:
    """A logistic regression that predicts a text's label from its embedding or its n-gram counts."""

    ngrams: NDArray[np.int64]
    """The hashes of the n-grams that have weights, ascending. A classifier of embeddings has none."""
    idf: NDArray[np.float32]
    """The inverse document frequency of each of `ngrams`, and then one value for all unknown n-grams."""
    weights: NDArray[np.float32]
    bias: NDArray[np.float32]

    @classmethod
    def fit(cls, features: Features, labels: NDArray[np.int64], classes: int) -> Self:
        """Train a classifier on one row of `features` for each label. Labels are integers below `classes`."""
        ngrams, counts = np.unique(features.indices if sparse.issparse(features) else [], return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_NGRAMS])
        idf = 1 + np.log((1 + len(labels)) / (1 + np.append(counts[kept], 0)))
        width = len(kept) + 1 if sparse.issparse(features) else features.shape[1]
        weights, bias = np.zeros((width, classes), np.float32), np.full(classes, UNSEEN_SCORE, np.float32)
        classifier, seen = cls(ngrams[kept].astype(np.int64), idf.astype(np.float32), weights, bias), np.unique(labels)
        bias[seen] = 0
        if len(seen) > 1:
            scored = seen[1:] if len(seen) == 2 else seen  # Of two classes, only the second gets weights.
            weights[:, scored], bias[scored] = _regression(classifier._scaled(features), labels)
        return classifier

    def log_probabilities(self, features: Features) -> NDArray[np.float64]:
        scores = (self._scaled(features) @ self.weights + self.bias).astype(np.float64)
        scores -= scores.max(axis=1, keepdims=True)
        return np.asarray(scores - np.log(np.exp(scores).sum(axis=1, keepdims=True)))

    def to_bytes(self) -> bytes:
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **vars(self))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(**np.load(io.BytesIO(content), allow_pickle=False))

    def _scaled(self, features: Features) -> Features:
        """Scale each row to unit length, after TF-IDF for n-grams.

        Unknown n-grams count toward the length, so an unfamiliar text gets weak scores.
        """
        if not sparse.issparse(features):
            return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
        columns, unknown = np.searchsorted(self.ngrams, features.indices), len(self.ngrams)
        columns[np.append(self.ngrams, -1)[columns] != features.indices] = unknown
        values = (1 + np.log(features.data)) * self.idf[columns]
        rows = np.repeat(np.arange(features.shape[0]), np.diff(features.indptr))
        values *= (columns != unknown) / np.sqrt(np.bincount(rows, values**2))[rows]
        return sparse.csr_array((values, columns, features.indptr), shape=(features.shape[0], unknown + 1))


def _regression(rows: Features, labels: NDArray[np.int64]) -> tuple[Any, Any]:
    """Fit a logistic regression, and return its weights and bias.

    The best weights lie in the span of the rows, which is far smaller to search than the space of all features.
    """
    from sklearn.linear_model import LogisticRegression  # Only training needs it, and it is slow to load.
    from sklearn.utils.extmath import safe_sparse_dot

    products = safe_sparse_dot(rows, rows.T, dense_output=True)
    products[np.diag_indices_from(products)] += 0.01  # Equal rows would make it singular.
    coordinates = linalg.cholesky(products, lower=True)
    with warnings.catch_warnings(action="ignore"):  # The test judges the result, however far training got.
        model = LogisticRegression(C=INVERSE_PENALTY, tol=1e-3).fit(coordinates, labels)
    return rows.T @ linalg.solve_triangular(coordinates, model.coef_.T, trans="T", lower=True), model.intercept_
