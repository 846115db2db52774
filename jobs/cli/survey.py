"""Builds a step's prompts for a seeded sample of rows, from which `rayform check` estimates the whole job."""

import bisect
import functools
import itertools
import math
import statistics
from typing import TYPE_CHECKING

import msgspec

from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.engine.pooling.recipe import require_recipe
from ...actors.engine.pooling.texts import TextEncoder
from ...actors.engine.requests.tokenization import PromptEncoder
from ...params.errors import InputError
from ...params.requests import Request
from ...params.sampling import SamplingParams
from ...params.wire import encode_body
from ..runner.plan import Plan
from ..sources.sampling import sample_positions
from ..steps.step import Batch, RowKey

if TYPE_CHECKING:
    from ...actors.engine.images.processor import ImageProcessor

ROWS = 1000
IMAGE_ROWS = 100  # Each is fetched and decoded.
LONG_ROWS = 20
TOKENS = 300_000
"""The number of prompt tokens past which a sample of chunked texts stops growing."""
READ_BYTES = 256 * 2**20
READ_FILES = 16
"""How many files are sampled, from their starts only, if reaching a uniform sample would read over READ_BYTES."""


class Survey:
    """The token counts and failures of one step's prompts for a sample of the job's rows."""

    def __init__(self, plan: Plan, step: str, checkpoint: Checkpoint) -> None:
        self._plan, self._step, self._task, self._checkpoint = plan, step, plan.tasks.tasks[step], checkpoint
        self._encoder = PromptEncoder(checkpoint.tokenizer)
        self.context = checkpoint.max_model_len
        if self._task.embed is not None:
            from ...actors.engine.pooling.loader import PoolingLoader  # A job that generates need not load it.

            recipe = require_recipe(self._task.engine, self._task.pooling)
            self.context = PoolingLoader(self._task.engine, checkpoint, recipe).max_length
            self._texts = TextEncoder(checkpoint.tokenizer, recipe, checkpoint.vocab_size, self.context)
        self.first: tuple[int, str] | None = None
        """The position of the first sampled row that has a prompt, and that prompt as the model sees it."""
        self.prompts: dict[int, list[int]] = {}
        """The token ids of each row's first prompt, by row position, for the first few rows only."""
        self.source: str | None = None
        """The source text from which the answer of the row in `first` may quote."""
        self.failures: dict[int, str] = {}
        self.lengths: list[int] = []
        """The length of each sampled prompt in tokens. A row that is split has one for each chunk."""
        self.image_lengths: list[int] = []
        self.tokens: dict[int, int] = {}
        """The total prompt tokens of each sampled row, by row position."""
        self.requests = self.most_generated = 0
        self.has_labels = False
        """Whether `most_generated` is bounded by the longest choice label instead of max_tokens."""
        self._longest = functools.cache(self._count_longest)
        self._seen: set[int] = set()
        self._is_duplicate: dict[int, bool] = {}
        self.prefix: list[int] | None = None
        """The tokens that all prompts start with."""
        self.is_uniform = True
        """Whether every row of the job was as likely to be in the sample."""
        self._has_images = bool(self._task.image_columns)
        is_split = self._task.chunk_tokens is not None
        for count in (LONG_ROWS, IMAGE_ROWS, ROWS)[not is_split :]:
            if unseen := [position for position in self._sample(count) if position not in self.tokens]:
                self._add_rows(unseen)
            if self._has_images or (is_split and sum(self.lengths) > TOKENS):
                break

    @property
    def scale(self) -> float:
        """The number of the job's rows that each sampled row represents."""
        return len(self._plan.positions) / len(self.tokens)

    @property
    def duplicates(self) -> int:
        """The number of sampled rows whose requests are all greedy and repeat those of earlier sampled rows."""
        reads_input_only = set(self._plan.pipeline.steps[self._step].columns) <= set(self._plan.schema.names)
        return sum(self._is_duplicate.values()) * reads_input_only  # Any earlier answer is just a placeholder here.

    @property
    def margin(self) -> float:
        """The relative margin of error, at 95% confidence, of the estimate of the job's total prompt tokens."""
        counts = list(self.tokens.values())
        if len(counts) < 2 or not any(counts):
            return 0.0
        error = statistics.stdev(counts) * math.sqrt((1 - 1 / self.scale) / len(counts))
        return 1.96 * error / statistics.fmean(counts)

    def _sample(self, count: int) -> list[int]:
        """Return a seeded sample of up to `count` row positions. A larger sample contains a smaller one."""
        positions, files = self._plan.positions, self._plan.source.files
        starts = list(itertools.accumulate((file.rows for file in files), initial=0))

        def file_at(place: int) -> int:
            return bisect.bisect(starts, positions[place]) - 1

        places = sample_positions(len(positions), count, self._plan.tasks.first.sampling_params.seed)
        skipped = {file_at(place): positions[place] - starts[file_at(place)] for place in places}
        if sum(files[file].bytes * rows / files[file].rows for file, rows in skipped.items()) <= READ_BYTES:
            return [positions[place] for place in places]
        self.is_uniform = False
        chosen = [file_at((2 * part + 1) * len(positions) // (2 * READ_FILES)) for part in range(READ_FILES)]
        # Sample equally many rows for each part of the input, so that no part weighs more.
        width = max(1, min(READ_BYTES // READ_FILES * files[file].rows // files[file].bytes for file in chosen))
        sample = set()
        for place in places:
            part = place * READ_FILES // len(positions)
            first, stop = (bisect.bisect_left(positions, start) for start in starts[chosen[part] : chosen[part] + 2])
            offset = (part - chosen.index(chosen[part])) * width + place % width
            sample.add(positions[first + offset % (stop - first)])
        return sorted(sample)

    def _add_rows(self, positions: list[int]) -> None:
        self.tokens |= dict.fromkeys(positions, 0)
        source = self._plan.source
        [tables], rows = source.read_in_pieces([positions]), iter(positions)
        for table in tables:
            batch = Batch(table, list(map(RowKey, itertools.islice(rows, len(table)))))
            for key, request in self._plan.pipeline.dry_run(self._step, batch):
                assert key.row is not None
                try:
                    if key.row in source.faults:
                        raise InputError(source.faults[key.row])
                    if not isinstance(request, Request):
                        raise InputError(request.outputs[0].error)
                    (self._add_text if request.pooling else self._add)(key.row, request)
                    self._is_duplicate[key.row] = self._repeats(request) and self._is_duplicate.get(key.row, True)
                except ValueError as error:
                    self.failures.setdefault(key.row, str(error))

    def _repeats(self, request: Request) -> bool:
        params = request.params and msgspec.structs.replace(request.params, seed=None)
        if params and (params.temperature or params.logits_processors):
            return False
        count = len(self._seen)
        self._seen.add(hash((repr(params), encode_body(request), *request.prompt.images)))
        return len(self._seen) == count

    def _most_tokens(self, params: SamplingParams) -> int | None:
        """Return the most tokens that an answer can have. A reasoning model may use all of max_tokens for a label."""
        constraint = params.structured_outputs
        if constraint is None or constraint.choice is None or self._thinks:
            return params.max_tokens
        self.has_labels = True
        longest = self._longest(tuple(constraint.labels())) + 1  # The end token follows.
        return min(longest, params.max_tokens or longest)

    def _count_longest(self, labels: tuple[str, ...]) -> int:
        return max(len(self._checkpoint.tokenizer.encode(label, add_special_tokens=False)) for label in labels)

    @functools.cached_property
    def _thinks(self) -> bool:
        return self._checkpoint.thinks(self._task.chat_template_kwargs)

    def _add_text(self, position: int, request: Request) -> None:
        assert request.pooling is not None
        tokens = self._texts.encode(request.prompt, request.pooling).tokens
        if self.first is None or position < self.first[0]:
            self.first = position, self._checkpoint.tokenizer.decode(tokens)
        self.lengths.append(len(tokens))
        self.requests += 1
        self.tokens[position] += len(tokens)

    def _add(self, position: int, request: Request) -> None:
        params, context = request.params, self._checkpoint.max_model_len
        assert params is not None
        self._has_images |= bool(request.prompt.images)
        files = self._processor.read(request.prompt) if request.prompt.images else []
        text, tokens = self._encoder.encode(request.prompt, None if params.truncate_prompt_tokens else context, files)
        if self.first is None or position < self.first[0]:
            self.first = position, text or ""
            self.source = params.structured_outputs.source if params.structured_outputs else None
        self.lengths.append(len(tokens))
        if len(self.prompts) < LONG_ROWS:
            self.prompts.setdefault(position, tokens)
        if files:
            self.image_lengths.append(sum(image.tokens for pages in files for image in pages))
        if kept := params.truncate_prompt_tokens:
            tokens = tokens[-(context - 1 if kept == -1 else min(kept, context - 1)) :]
        if len(tokens) >= context:
            raise InputError(f"its prompt has {len(tokens):,} tokens, and the context is {context:,}")
        self.requests += 1
        self.tokens[position] += len(tokens)
        self.most_generated += params.n * min(self._most_tokens(params) or context, context - len(tokens))
        # Placeholder tokens are the same for every image, so they are not a shared prefix.
        self.prefix = [] if files else shared_start(tokens, tokens if self.prefix is None else self.prefix)

    @functools.cached_property
    def _processor(self) -> "ImageProcessor":
        from ...actors.engine.images.processor import ImageProcessor  # A job of text need not wait for it to load.

        return ImageProcessor(self._task.engine, self._checkpoint)


def shared_start(one: list[int], other: list[int]) -> list[int]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [token for token, _ in pairs]
