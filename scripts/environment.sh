# Sourced by the other scripts. VENV names the virtual environment's folder, PYTHON the interpreter
# to make it with, and TORCH a requirement for torch.
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
python=$venv/bin/python

install() {
    [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$venv"
    echo "Installing into $venv; the first time takes a few minutes."
    "$python" -m pip install --quiet "${TORCH:-torch}" -e "$1"
}
