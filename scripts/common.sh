# shellcheck shell=bash
# Shared by the project's scripts: the checkout, the download cache, and becoming root.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PILOTLIGHT_CACHE=${PILOTLIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/pilotlight}

# Tools that scripts/install-tools had to fetch come first; the system's follow.
for directory in "$HOME/.cargo/bin" "$PILOTLIGHT_CACHE/bin"; do
    [[ :$PATH: == *":$directory:"* ]] || PATH=$directory:$PATH
done
for directory in /usr/local/go/bin /usr/sbin /sbin; do
    [[ :$PATH: == *":$directory:"* ]] || PATH=$PATH:$directory
done
export PATH

say() { echo "${0#"$checkout"/}: $*" >&2; }

die() {
    say "$@"
    exit 1
}

# as_root REASON COMMAND...: runs the command as root, saying why if that takes sudo.
as_root() {
    local reason=$1
    shift
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "root is needed $reason, and there is no sudo; run this as root"
        say "using sudo $reason"
        sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" "$@"
    fi
}

# features_of_tests PROFILE: what the exporter's dev-dependencies switch on in its other dependencies.
# A dev build that asks for the same reuses the tests' build, instead of compiling tokio and all above it again.
features_of_tests() { [[ $1 != dev ]] || echo tokio/test-util; }

# cached DIRECTORY FUNCTION [ARGUMENT...]: unless DIRECTORY exists, has FUNCTION fill it.
# The function gets an empty directory as its first argument. Concurrent callers wait for
# the first, and nobody sees a half-filled directory.
cached() {
    local directory=$1 fill=$2
    shift 2
    [[ -d $directory ]] && return
    mkdir -p "$(dirname "$directory")"
    (
        set -e
        flock 9
        [[ -d $directory ]] && exit
        rm -rf "$directory.partial"
        mkdir "$directory.partial"
        "$fill" "$directory.partial" "$@" >&2
        mv "$directory.partial" "$directory"
    ) 9>"$directory.lock"
}
