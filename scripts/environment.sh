# Sourced by the other scripts. VENV names the virtual environment's folder, PYTHON the interpreter
# to make it with, and PINS any requirements that hold packages back.
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
python=$venv/bin/python

install() {
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    echo "Installing into $venv; the first time takes a few minutes."
    set -f  # a pin may have a star
    "$python" -m pip install --quiet $PINS -e "$1"
}
