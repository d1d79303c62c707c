PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest
NEWEST := .venv-newest
# Two test processes with a thread each: the models are tiny, and more threads would only contend.
# The GPU tests are rehearsed on the CPU.
# glibc keeps freed memory, so that each step's logits do not fault their pages in again.
pytest = OMP_NUM_THREADS=1 RAYON_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1000000000 MALLOC_TRIM_THRESHOLD_=2000000000 \
	HFPAD_TEST_DEVICE=cpu $(1)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder
# pip compiles nothing here, so Python must keep what it compiles, or every new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench bench-gpu sweep-check sweep-engines sweep-generation sweep-heads sweep-models sweep-plans sweep-prefixes sweep-templates test-gpu test-lowest test-newest test-install

demo: .venv/.installed
	$(BIN)/python -m hfpad demo

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(call pytest,.venv)

# The tests in tests/gpu, on one GPU. They need no network. HFPAD_TEST_DEVICE=cpu rehearses them.
test-gpu: .venv/.installed
	HFPAD_TEST_DEVICE=$${HFPAD_TEST_DEVICE:-cuda} HF_HUB_OFFLINE=1 $(BIN)/pytest tests/gpu

# Speed and memory on one GPU, written into docs/gpu.md.
bench-gpu: .venv/.installed
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} HF_HUB_OFFLINE=1 $(BIN)/python recipes/benchmarks/gpu.py

# Every figure in docs/benchmarks.md, written into that page with its chart. ONLY="collate pack" runs some.
bench: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python recipes/benchmarks/run.py $(ONLY)

# The fast engines against the stock tokenizers. ONLY="gpt2 bert" runs some.
sweep-engines: .venv/.installed
	$(BIN)/python -m tests.encoding.engines.sweep $(ONLY)

# Every family in transformers, batched and alone, written into docs/models.md. ONLY="llama t5" only prints those.
sweep-models: .venv/.installed
	$(BIN)/python -m tests.modeling.sweep $(ONLY)

# padding_free with shared prefixes on every family, against each row alone. ONLY="llama jamba" runs some.
sweep-prefixes: .venv/.installed
	$(BIN)/python -m tests.modeling.sweep_prefixes $(ONLY)

# hfpad.generate on every causal family, against each prompt alone, with the path it takes. ONLY="llama jamba" runs some.
sweep-generation: .venv/.installed
	$(BIN)/python -m tests.modeling.sweep_generation $(ONLY)

# The attention shapes that cuDNN would plan for in 1,000 steps. It needs HFPAD_DATA. ONLY="padded flat" runs some.
sweep-plans: .venv/.installed
	$(BIN)/python -m tests.gpu.sweep_plans $(ONLY)

# tasks.Chat on random conversations, under every chat template that TRL installs. ONLY="qwen3 gptoss" runs some.
sweep-templates: .venv/.installed
	$(BIN)/python -m tests.chat.sweep $(ONLY)

# hfpad.check on every setup of its tests, with pretrained models. ONLY="sft reward" runs some.
sweep-check: .venv/.installed
	$(BIN)/python -m tests.checking.sweep $(ONLY)

# The head at targets against each family's own loss. ONLY="gemma2 bert" runs some.
sweep-heads: .venv/.installed
	$(BIN)/python -m tests.modeling.sweep_heads $(ONLY)

# The tests again, with every lower bound in pyproject.toml as a pin. TRL 1 needs later releases: only its templates serve.
test-lowest: $(LOWEST)/.installed
	$(call pytest,$(LOWEST))

# The tests again, with the newest torch and transformers that install. ONLY=tests/gpu runs some.
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile --upgrade --upgrade-strategy eager --editable ".[dev]"
	$(NEWEST)/bin/pip list 2>/dev/null | grep -E '^(torch|transformers) '
	$(call pytest,$(NEWEST)) $(ONLY)

test-install: .venv/.installed
	sh tests/install.sh

# The development environment pins torch; the package does not.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".[dev]"
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	sed -nE 's/^( +|ray = \[)"([a-z0-9-]+)(\[[a-z]+\])?>=([0-9.]+)[,"].*/\2==\4/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/pins.txt --editable ".[dev]"
	$(LOWEST)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $(LOWEST)/templates trl
	touch $@
