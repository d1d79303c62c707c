#!/bin/sh
# Install the last commit outside the checkout, from a wheel and from a git URL, and run the commands there.
# The dependencies are borrowed from .venv, which saves installing torch twice more.
set -eu
root=$PWD
packages=$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" clone
"$root/.venv/bin/pip" wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone
printf 'text\nChai is life\n' > data.csv

for source in wheels/hfpad-*.whl "git+file://$root"; do
    "$root/.venv/bin/python" -m venv --clear env
    env/bin/pip install --quiet --no-deps "$source"
    echo "$packages" > "$(env/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    env/bin/python -c 'import hfpad, sys; assert hfpad.__file__.startswith(sys.prefix), hfpad.__file__'
    env/bin/hfpad demo
    env/bin/hfpad inspect data.csv --tokenizer distilbert/distilbert-base-uncased --html report.html
done
