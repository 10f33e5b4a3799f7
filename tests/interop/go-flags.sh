# shellcheck shell=bash
# How the Go clients are compiled. Vet and the build must agree, or neither reuses the other's work.

# They take longer to optimise than to run. The standard library is shared with the Go workloads.
export GOFLAGS="${GOFLAGS:-} '-gcflags=all=-N -l -dwarf=false' -gcflags=std= -ldflags=-s"
# The compiler spends much of its time collecting garbage.
export GOGC=400
