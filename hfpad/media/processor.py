"""`PolicyProcessor`: a `PolicyTokenizer` whose conversations may hold images and audio."""

from __future__ import annotations

import copy
import importlib.util
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import transformers

from hfpad.encoding.configuring import Model, described
from hfpad.encoding.engines.copies import copy_tokenizer
from hfpad.encoding.vocabulary import Vocabulary
from hfpad.errors import HfpadError, check_path, check_type, cite, loading
from hfpad.modeling.facts.model_facts import ModelFacts
from hfpad.policies import Policy, Truncation
from hfpad.settings import UnknownSettingError
from hfpad.tokenizer import PolicyTokenizer, StrictFormError, new_tally, refuse_policy_settings
from hfpad.tokenizer_base import checked_policy, save_beside, stored_beside

_MEDIA_ARGUMENTS = {"images", "audio", "audios", "videos"}


class PolicyProcessor(PolicyTokenizer):
    """A transformers processor under a policy. It goes wherever a `PolicyTokenizer` does.

        proc = PolicyProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", Policy(2048))
        prepared = proc.prepare(dataset, tasks.Chat())

    Images and clips may be in a conversation's parts, or in an `images` or `audios` column. `prepare` reads only their
    sizes, and the collator makes the pixels and features.

    Args:
        processor: It is copied and never changed, so set its image size and add any tokens first.
        model: As for `PolicyTokenizer`. A model is also tried on images or clips, in a batch and alone.
        media_root: The folder that relative paths in the data begin in. By default the working directory.
        fetch_urls: Download the URLs that the data names, once, into the prepared rows.
    """

    def __init__(
        self,
        processor: Any,
        policy: Policy | None = None,
        *,
        model: Model | None = None,
        engine: str = "auto",
        media_root: str | Path | None = None,
        fetch_urls: bool = False,
    ) -> None:
        own = _copy_of(processor)
        check_type("fetch_urls", fetch_urls, bool, "True or False")
        root = None if media_root is None else check_path("media_root", media_root).expanduser().absolute()
        if root and not root.is_dir():
            raise HfpadError(f"media_root must be a folder, and {cite(str(media_root))} is none.")
        if policy is None:
            policy = Policy(truncation=Truncation(side=own.tokenizer.truncation_side))

        from hfpad.media.processing import LearnedProcessor

        vocabulary = Vocabulary(own.tokenizer, checked_policy(policy).pad_token, engine)
        own.tokenizer = copy_tokenizer(vocabulary.tokenizer)  # The processor's calls change its backend's settings.
        vocabulary.processing = self._learned = LearnedProcessor(own, root=root, fetch_urls=fetch_urls)
        known = ModelFacts() if model is None else model
        if isinstance(model, torch.nn.Module) and not self._takes_text_alone:
            known = ModelFacts.of(model)
        self._setup, self._tally = described(vocabulary, policy, known), new_tally()
        if isinstance(model, torch.nn.Module):
            self._try(model)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        policy: Policy | None = None,
        *,
        model: Model | None = None,
        engine: str = "auto",
        media_root: str | Path | None = None,
        fetch_urls: bool = False,
        **kwargs: Any,
    ) -> PolicyProcessor:
        """Load a processor, with its model's config and its saved policy where it has them.

        Args:
            **kwargs: For `AutoProcessor.from_pretrained`, such as the image processor's `size`.
        """
        refuse_policy_settings(kwargs)
        _check_extra()
        with loading("processor", name):
            processor = transformers.AutoProcessor.from_pretrained(name, **kwargs)
        policy, model = stored_beside(name, policy, model, kwargs)
        return cls(processor, policy, model=model, engine=engine, media_root=media_root, fetch_urls=fetch_urls)

    def configure(self, model: torch.nn.Module, *, probe: bool = True) -> None:
        """As for a `PolicyTokenizer`. The probe also runs an image and a clip, padded and alone."""
        super().configure(model, probe=probe and self._takes_text_alone)
        if probe:
            self._try(model)

    @property
    def _takes_text_alone(self) -> bool:
        """If not, what padding does to a row of text says nothing about its batches."""
        return self._learned.maker.merging(None).takes_text_alone

    def _try(self, model: torch.nn.Module) -> None:
        findings = self._learned.findings(model, self._setup.side)
        self._learn(self._setup.with_facts(replace(self._setup.facts, **findings)))

    def __call__(self, text: Any = None, text_pair: Any = None, **options: Any) -> Any:
        """Texts alone, as a `PolicyTokenizer` takes them."""
        if named := _MEDIA_ARGUMENTS & options.keys():
            raise UnknownSettingError(
                f"A call takes no {min(named)}. Put them in conversations, for proc.prepare or hfpad.generate; or "
                "call the stock processor, which is proc.processor."
            )
        return super().__call__(text, text_pair, **options)

    def save_pretrained(self, folder: str | Path, **kwargs: Any) -> None:
        """Save the processor, which plain `AutoProcessor` loads too, and beside it the policy."""
        if check_path("folder", folder).is_file():
            raise HfpadError(f"{folder} is a file. save_pretrained needs a folder.")
        own = copy.copy(self.processor)
        own.tokenizer = self.tokenizer
        own.save_pretrained(folder, **kwargs)
        save_beside(folder, self.policy, self._setup.facts)

    @property
    def processor(self) -> Any:
        """hfpad's copy of the transformers processor. Read and call it, but do not change it."""
        return self._learned.processor

    if not TYPE_CHECKING:  # So type checkers still catch a misspelt name.

        def __getattr__(self, name: str) -> NoReturn:
            raise StrictFormError(f"A PolicyProcessor has no {name}. The transformers processor is proc.processor.")

    def __repr__(self) -> str:
        return f"PolicyProcessor({self.tokenizer.name_or_path!r}, {self.policy})"


def _check_extra() -> None:
    if importlib.util.find_spec("PIL") is None:
        raise HfpadError("A PolicyProcessor needs Pillow. Install hfpad with the extra `media`.")


def _copy_of(processor: Any) -> Any:
    """A copy whose tokenizer has the processor's chat template."""
    tokenizer = getattr(processor, "tokenizer", None)
    if not isinstance(processor, transformers.ProcessorMixin) or tokenizer is None:
        raise HfpadError(
            f"PolicyProcessor wraps a transformers processor that has a tokenizer, not {cite(processor)}. For a name "
            "or a folder, use PolicyProcessor.from_pretrained; for a model of text alone, PolicyTokenizer."
        )
    _check_extra()
    template = processor.chat_template or tokenizer.chat_template
    if not template:
        raise HfpadError(
            f"{type(processor).__name__} has no chat template, which is what says where an image or a clip goes. Use "
            "an instruction-tuned model's processor, or set its chat_template before you wrap it."
        )
    own = copy.deepcopy(processor, {id(tokenizer): copy_tokenizer(tokenizer, shares_model=False)})
    own.chat_template = own.tokenizer.chat_template = template
    return own
