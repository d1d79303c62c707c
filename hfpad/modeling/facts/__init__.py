"""What a model's structure and config say. Nothing is run."""

from hfpad.modeling.facts.model_facts import ModelFacts as ModelFacts  # Pickles of earlier releases look for it here.
