# shellcheck shell=bash
# Timed stages that run side by side, and whose output is never mixed.

stage_records=$(mktemp -d)
trap 'rm -rf "$stage_records"' EXIT
background_jobs=()
# A script that is a stage of another adds its failed tests to that one's.
export PILOTLIGHT_FAILED_TESTS=${PILOTLIGHT_FAILED_TESTS:-$stage_records/failed-tests}

# stage NAME COMMAND...: runs and times the command. `summarize` reports a failure.
stage() {
    local name=$1 start=$SECONDS verdict=ok
    shift
    echo "=== $name"
    "$@" || verdict=FAILED
    printf '%-24s %5d s  %s\n' "$name" $((SECONDS - start)) "$verdict" | tee -a "$stage_records/summary" |
        sed 's/^/=== /'
}

# in_background COMMAND...: starts the command, and keeps its output for `await_background`.
in_background() {
    local log=$stage_records/${#background_jobs[@]}.log
    : >"$log"
    {
        # Bash has background jobs ignore Ctrl-C, and their children would inherit that.
        trap - INT QUIT
        "$@"
    } &>>"$log" &
    background_jobs+=($!)
}

# Follows each job's output to its end, in the order in which they were started.
await_background() {
    local index
    for index in "${!background_jobs[@]}"; do
        tail --lines=+1 --follow --sleep-interval=0.2 --pid="${background_jobs[index]}" "$stage_records/$index.log"
        wait "${background_jobs[index]}" || echo "a background job FAILED" >>"$stage_records/summary"
    done
    background_jobs=()
}

all_stages_passed() { ! grep -q 'FAILED$' "$stage_records/summary"; }

# The messages of failed tests, Rust's and the browser's. The logs of their processes may have pushed them far up.
repeat_failures() {
    grep -hs --after-context=6 "^thread '.*panicked at" "$stage_records"/*.log || true
    grep -hs --after-context=20 '✖ failing tests:' "$stage_records"/*.log || true
}

# Prints each stage's time and verdict, and fails if any stage did.
summarize() {
    echo
    if ! all_stages_passed; then
        repeat_failures | cut -c -600 >>"$PILOTLIGHT_FAILED_TESTS"
        cat "$PILOTLIGHT_FAILED_TESTS"
    fi
    cat "$stage_records/summary"
    printf '%-24s %5d s\n' 'from start to end' "$SECONDS"
    all_stages_passed
}
