"""Two steps with images, for `tests.training.jobs` to run on two ranks."""

import hfpad
from hfpad import Padding, Policy
from tests.media.tiny import prepared, proc, tiny_model
from tests.training.jobs import arguments, weights

MEDIA_JOBS = [  # the family, its padding, and whether DDP looks for unused weights
    ("qwen3_vl", "free", False),
    ("qwen2_vl", "longest", False),
    ("gemma3", "free", True),
    ("llava", "longest", True),  # with only its projector trained
]


def run_media(folder, family, padding, finds_unused, *, ranks):
    """In the first step one rank has only text, and in the second both have. Adam's momentum shows a zero gradient."""
    model, rows = tiny_model(family), prepared(family).select([0, 4, 4, 4, 4, 3])
    if family == "llava":
        model.requires_grad_(False).model.multi_modal_projector.requires_grad_(True)
    options = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2 // ranks}
    options |= {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-3}
    args = arguments(folder, ddp_find_unused_parameters=finds_unused, **options)
    hfpad.Trainer(model, args, None, rows, processing_class=proc(family, Policy(padding=Padding(padding)))).train()
    return weights(model)
