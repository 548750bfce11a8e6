"""The entry points that need PyTorch. They import it when they are called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._session import Session
from ._values import DeviceLike

if TYPE_CHECKING:
    from .torch import Net


def from_torch(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: Mapping[str, int | Iterable[int]] | int | Iterable[int] | None = None,
) -> "Net":
    """Imports a PyTorch module, with a copy of its weights, for training and for evaluation.

    `args` and `kwargs` are example inputs, whose first axis is the batch. Their other axes are
    fixed, unless `dynamic` names them: by argument, as in `{"input_ids": 1}`, or for all. What is
    no tensor is a constant. An `UnsupportedError` lists every op that cannot be imported.
    """
    from .torch._net import of_example

    if not isinstance(args, tuple | list):
        args = (args,)
    return of_example(model, args, kwargs or {}, dynamic)


def generate(
    model: Any,
    input_ids: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    temperature: float = 0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    device: DeviceLike = None,
) -> Any:
    """Continues prompts with a causal model of transformers, and gives prompts and continuations.

    Prompts are padded on the left. A `temperature` of 0 takes the likeliest token; any other
    samples from the `top_k` likeliest that make up `top_p` of the probability. A row ends at the
    model's end token, and is then padded. The result is PyTorch's tensor if `input_ids` is one, and
    otherwise a NumPy array. It runs in this process, and the first call for a model traces it.
    """
    from .torch._generation import Sampling, generate

    sampling = Sampling(temperature, top_k, top_p, seed)
    ends = eos_token_id, pad_token_id
    with Session().within():
        return generate(model, input_ids, attention_mask, max_new_tokens, sampling, ends, device)
