"""The head at targets on every family: the loss and gradients against the model's own.

python -m tests.modeling.sweep_heads [MODEL_TYPE ...]
"""

import collections
import sys
import warnings

import torch
import transformers

from hfpad.modeling.head import output_layer
from hfpad.modeling.head.at_targets import loss_only
from hfpad.modeling.head.reading import read_head
from tests.modeling.families import WORDS, build


def labelled_batch():
    """Padded rows with more targets than a chunk of a tiny model holds."""
    draw = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(5, WORDS, (2, 6, 32), generator=draw)
    mask = torch.arange(32) < torch.tensor([32, 30, 32, 9, 28, 32])[:, None]
    is_target = mask & (torch.rand(ids.shape, generator=draw) < 0.9)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels.masked_fill(~is_target, -100)}


def step(model, batch):
    """The output, and the gradient of its loss, with the same dropout every time."""
    torch.manual_seed(0)
    output = model(**batch)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output.loss * 3, trained, materialize_grads=True)
    return output, torch.cat([gradient.flatten() for gradient in gradients])


def outcome(kind, task):
    try:
        has_router = hasattr(transformers.AutoConfig.for_model(kind), "output_router_logits")
        model = build(kind, task, **{"output_router_logits": True} if has_router else {}).train()
        own, own_gradient = step(model, labelled_batch())
        assert torch.allclose(step(model, labelled_batch())[1], own_gradient, atol=1e-5)
    except Exception:
        return "stock code cannot run it, or not twice alike"
    if isinstance(head := read_head(model), str):
        return f"steps aside: {head}"
    with loss_only(model, head):
        output, gradient = step(model, labelled_batch())
    is_same = (
        abs(output.loss - own.loss) < 1e-5 * own.loss and (gradient - own_gradient).norm() < 1e-4 * gradient.norm()
    )
    return "exact" if is_same and output.logits is None else "DIFFERENT"


def main(named):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    output_layer.CHUNK_LOGITS = 1
    counts = collections.Counter()
    for task in ("CausalLM", "MaskedLM"):
        for kind in getattr(transformers, f"AutoModelFor{task}")._model_mapping._model_mapping:
            if kind in named or not named:
                found = outcome(kind, task)
                counts[found.partition(":")[0]] += 1
                print(task, kind, found, flush=True)
    print(dict(counts))
    return "DIFFERENT" in counts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
