package interop

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.opentelemetry.io/collector/pdata/pprofile"
)

// The `profile.frame.type` of each function's frames.
func frameTypes(dictionary pprofile.ProfilesDictionary) map[string]string {
	types, text := map[string]string{}, dictionary.StringTable()
	for _, location := range dictionary.LocationTable().All() {
		for _, index := range location.AttributeIndices().All() {
			attribute := dictionary.AttributeTable().At(int(index))
			if text.At(int(attribute.KeyStrindex())) == "profile.frame.type" {
				function := dictionary.FunctionTable().At(int(location.Lines().At(0).FunctionIndex()))
				types[text.At(int(function.NameStrindex()))] = attribute.Value().Str()
			}
		}
	}
	return types
}

func TestPythonsFunctionsReachPprofTheCollectorAndThePage(t *testing.T) {
	t.Parallel()
	script, err := filepath.Abs("../workloads/runtimes/books.py")
	check(t, err)
	c := startCollector(t, "grpc", nil)
	e := start(t, setup{config: "window: 1s\n" + otlpConfig(c, "grpc", ""), target: exec.Command("/usr/bin/python3", script, "chain", "600")})
	_, err = io.WriteString(e.shop.stdin, "\n")
	check(t, err)

	source, err := os.ReadFile(script)
	check(t, err)
	number := 1 + slices.IndexFunc(strings.Split(string(source), "\n"), func(line string) bool { return strings.HasSuffix(line, "# calls tally") })
	eventually(t, "the line that calls tally", func() bool {
		for _, location := range e.pprof(t, "profile?since=1h").Location {
			if line := location.Line[0]; fmt.Sprint(line.Function.Name, line.Function.Filename, line.Line) == fmt.Sprint("Books.post", script, number) {
				return true
			}
		}
		return false
	})
	eventually(t, "the type of its frame", func() bool {
		taken := c.ofType(cpuType)
		return slices.ContainsFunc(taken, func(one delivery) bool {
			return one.frameTypes["Books.post"] == "cpython" && one.frameTypes["Py_RunMain"] == "native"
		})
	})
	inBrowser(t, "runtimes.test.js", "PYTHON="+e.url)
}
