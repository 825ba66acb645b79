#!/bin/sh
# What `make demo` runs. Everything that it writes goes to the folder that it is given.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1" && cd "$1"

step() { printf '\n== %s\n' "$1"; }
show() { printf '\n$ %s\n' "$*"; "$@"; }

step "Train a small network on handwritten digits, and convert it"
cp "$examples/digits.py" .
show python digits.py

step "Convert ResNet-18 to int8, and run it on photographs (the first time, this fetches 47 MB from Hugging Face)"
cp "$examples/resnet18.py" model.py
python "$examples/photos.py" .
show convert model --to flatbuf --quantize int8 --calibration calibration --device phone
show pocketgraph run model.pocket photos --delegate cpu

step "Hold it against its source, and against LiteRT"
show pocketgraph compare model.py model.pocket --inputs photos
show pocketgraph compare model.pocket --with tflite --inputs photos

step "Run it as it was placed for a phone, on the simulated NPU"
show pocketgraph run model.pocket photos/cat.jpg --delegate npu,cpu
pocketgraph inspect model.pocket --html report.html > /dev/null

step "Convert a language model by its name, and ask it something (the first time, this fetches 270 MB)"
show convert hf:HuggingFaceTB/SmolLM2-135M-Instruct --quantize int4
show pocketgraph generate SmolLM2-135M-Instruct.pocket "What is the capital of France?" --temperature 0 --max-tokens 64
printf '\nOpen %s in a browser.\n' "$PWD/report.html"
