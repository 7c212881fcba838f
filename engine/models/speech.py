"""What the Transformer needs to be Whisper: convolutions in place of source embeddings, and a prompted decoder."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine import kernels
from engine.kernels.arguments import Table
from engine.kernels.memory import Download
from engine.models.attention import Encode, Prefill, Sequences
from engine.models.cache import Network, SlotCache
from engine.models.layers import Linear
from engine.models.slots import Shape

_TAPS = 3


@dataclass(eq=False)
class Sound:
    """The source of a request for speech. Its length is the number of pool rows that it takes."""

    features: Tensor  # [frames, bins]
    prompt: list[int]  # the last of these is the input of the first step
    start: int  # the place in it of the start token, after which the model says what it hears
    languages: range  # if not empty, the likeliest of these tokens takes the place after that
    no_speech: int  # the token that says so
    finishes_by: int = 0  # see `search.timestamps`
    _heard: tuple[Download, int] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.features) // 2 + len(self.prompt)

    def __iter__(self) -> Iterator[int]:
        """The tokens that seed sampling. They leave out the sound, since windows may share their random numbers."""
        return iter(self.prompt[: self.start])

    def guesses(self) -> list[float]:
        """The probability of no speech, and then that of each of the `languages`. Call it once the search has run."""
        assert self._heard is not None
        return list(map(float, self._heard[0].wait()[self._heard[1]]))


class Front(nn.Module):
    """Two convolutions, as linear layers over overlapping rows. The second halves the number of frames."""

    def __init__(self, bins: int, width: int) -> None:
        super().__init__()
        self.first, self.second = Linear(_TAPS * bins, width, True, "gelu"), Linear(_TAPS * width, width, True, "gelu")

    def forward(self, x: Tensor) -> Tensor:
        """[N, frames, bins] to [N × frames / 2, width]."""
        frames = x.shape[1]
        if kernels.runs_on_host(x):
            # The silence that fills out a short clip is one frame over and over. Convolve just enough of it to get
            # the output for such frames, which is then the last but one.
            differing = (x != x[:, -1:]).any(2).any(0).nonzero()
            x = x[:, : (int(differing[-1]) if len(differing) else 0) // 2 * 2 + 8]
        for stride, layer in enumerate((self.first, self.second), 1):
            rows = F.pad(x, (0, 0, 1, 1)).flatten(1).unfold(1, _TAPS * x.shape[2], stride * x.shape[2])
            x = layer(rows.flatten(0, 1)).unflatten(0, (len(x), -1))
        if skipped := frames // 2 - x.shape[1]:
            x = torch.cat([x[:, :-1], x[:, -2:-1].expand(-1, skipped, -1), x[:, -1:]], 1)
        return x.flatten(0, 1)


@dataclass(frozen=True)
class _PrefillWithSource(Prefill):
    """Reads decoder prompts of equal length in one pass. Their tokens attend to the source as a step's beams do."""

    source: Table

    def to_source(self, layer: int, query: Tensor) -> Tensor:
        query, attend = query.unflatten(0, (len(self.source.rows), -1)), kernels.backend(query).attend
        return attend(query, self.heads, self.pools[layer], self.source, None, None, self.scale).flatten(0, 1)


class SpeechNetwork(Network, Protocol):
    """What `SpeechCache` needs of its Transformer."""

    config: Any
    front: Any
    decoder: Any
    output: Any

    def encode(
        self, sources: Sequences, pools: Sequence[Tensor], rows: Tensor, table: Tensor | None = None
    ) -> None: ...


class SpeechCache(SlotCache):
    """The prompt is the start of every beam's past."""

    network: SpeechNetwork
    captures_encoder = False  # the encoder reads `_heard`, which moves when an admission resizes it

    def __init__(self, network: SpeechNetwork, shape: Shape, native: bool) -> None:
        self._positions, self._longest_prompt = network.config.audio_positions, 0
        self._heard = network.embedding.new_empty(self._positions, network.config.width)  # the front's output
        super().__init__(network, replace(shape, steps=network.config.max_positions), native)

    def admit(self, first: int, sources: Sequence[Any]) -> None:
        def kind(sound: Sound) -> object:
            return sound if self.native else (len(sound.prompt), sound.start, sound.languages)

        for _, alike in itertools.groupby(sources, kind):
            sounds, size = list(alike), self._positions
            heard = self.network.front(torch.stack([sound.features for sound in sounds]).to(self._heard.dtype))
            self._heard.resize_as_(heard).copy_(heard)  # a recorded encoder takes one sound, so its address stays
            # The encoder looks its inputs up in a table, as it does for text.
            super().admit(first, [range(at * size, (at + 1) * size) for at in range(len(sounds))])
            self._read_prompts(slice(first, first := first + len(sounds)), sounds)

    def _encoding(self) -> Encode:
        network, layers, heard = self.network, self.pool.layers, self._heard
        return lambda sources, rows: network.encode(sources, layers, rows, heard)

    def _read_prompts(self, slots: slice, sounds: Sequence[Sound]) -> None:
        like, count = sounds[0], len(sounds)
        prompts = Sequences([sound.prompt for sound in sounds], self.shape.device)
        rows, guesses = self.pool.take(len(prompts.tokens)), []
        if like.languages:  # from the start token alone, so that no earlier text sways it
            starts = Sequences([[like.prompt[like.start]]] * count, self.shape.device)
            logits = self._logits(starts, rows[:count], slots, 0)[:, like.languages.start : like.languages.stop]
            prompts.tokens.view(count, -1)[:, like.start + 1] = logits.argmax(1) + like.languages.start
            guesses.append(logits.softmax(1))
        no_speech = self._logits(prompts, rows, slots, like.start).softmax(1)[:, like.no_speech, None]
        heard = Download(torch.cat([no_speech, *guesses], 1), private=True)
        for row, sound in enumerate(sounds):
            sound._heard = heard, row

        past = len(like.prompt) - 1
        self.past.rows[slots, :, :past] = rows.view(count, 1, -1)[:, :, :past]
        self.past.lengths[slots].fill_(past)
        self.past.shared[slots].fill_(past)
        self._longest_prompt = max(self._longest_prompt, past)

    def _logits(self, prompts: Sequences, rows: Tensor, slots: slice, place: int) -> Tensor:
        """Run the decoder over the prompts, and return the logits after the token at `place`.

        The keys and values of all the tokens are written to these `rows` of the pool.
        """
        network, source = self.network, Table(*(tensor[slots] for tensor in self.source))
        prefill = _PrefillWithSource(prompts, network.heads, network.scale, self.pool.layers, rows, source)
        states = network.decoder(network.embedding, prompts.tokens, prompts.positions, prefill)
        return network.output(states.unflatten(0, (len(prompts.sizes), -1))[:, place]).float()

    def _in_use(self, age: int) -> list[Table]:
        return super()._in_use(self._longest_prompt + age)
