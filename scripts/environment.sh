# Sourced by the other scripts. VENV names the virtual environment's folder, PYTHON the interpreter
# to make it with, and PINS a requirements file that chooses versions.
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
python=$venv/bin/python

install() {
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    echo "Installing into $venv; the first time takes a few minutes."
    "$python" -m pip install --quiet ${PINS:+-r "$PINS"} -e "$1"
}
