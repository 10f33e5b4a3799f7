package interop

import (
	"bytes"
	"debug/elf"
	"encoding/hex"
	"encoding/xml"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

func TestGooglesPprofReadsTheProfiles(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig()})
	e.waitForStacks(t)

	t.Run("the tool fetches a profile and prints the call chain", func(t *testing.T) {
		for path, chain := range map[string]string{
			"profile?seconds=3": `(?s)Type: cpu.*apply_discounts\s+price_basket\s+handle_order\s+main`,
			"slow?since=1h":     `(?s)Type: delay.*save_order\s+handle_order\s+main`,
			"drops?since=1h":    `(?s)Type: packets.*reason:\s+NO_SOCKET`,
		} {
			command := exec.Command(os.Getenv("PPROF"), "-traces", e.url+"/debug/pprof/"+path)
			command.Env = append(os.Environ(), "PPROF_TMPDIR="+t.TempDir())
			report, err := command.CombinedOutput()
			if err != nil || !regexp.MustCompile(chain).Match(report) {
				t.Errorf("%s: %v\n%.4000s", path, err, report)
			}
		}
	})

	t.Run("a scraper gets the next seconds as a delta profile", func(t *testing.T) {
		asked := time.Now()
		if kind := e.get(t, "/debug/pprof/profile?seconds=1").header.Get("Content-Type"); kind != "application/octet-stream" {
			t.Error(kind)
		}
		parsed := e.pprof(t, "profile?seconds=2")
		if time.Unix(0, parsed.TimeNanos).Before(asked) || parsed.DurationNanos < 1.9e9 || parsed.Period != int64(time.Second)/199 {
			t.Errorf("from %d for %d, period %d", parsed.TimeNanos, parsed.DurationNanos, parsed.Period)
		}
	})

	t.Run("addresses are offsets into the file with that build ID", func(t *testing.T) {
		file, err := elf.Open(shop)
		check(t, err)
		defer file.Close()
		note, err := file.Section(".note.gnu.build-id").Data()
		check(t, err)
		symbols, err := file.Symbols()
		check(t, err)
		text, checked := file.Section(".text"), 0
		for _, location := range e.pprof(t, "profile?since=1h").Location {
			for _, symbol := range symbols {
				if location.Mapping.File != shop || symbol.Name != location.Line[len(location.Line)-1].Function.Name {
					continue
				}
				checked++
				within := location.Address - (symbol.Value - text.Addr + text.Offset)
				if within > symbol.Size || location.Mapping.BuildID != hex.EncodeToString(note[16:]) || !location.Mapping.HasFunctions {
					t.Errorf("%s at %#x in %+v", symbol.Name, location.Address, location.Mapping)
				}
			}
		}
		if checked < 4 {
			t.Errorf("only %d locations of the shop", checked)
		}
	})

	t.Run("label filters and the other formats", func(t *testing.T) {
		for filter, wanted := range map[string]bool{"comm=shop": true, "comm=other&comm=shop": true, "comm=shop&node=other": false,
			"selector=%7Bcomm%3D~%22s.*%22%7D": true} {
			folded := string(e.get(t, "/debug/pprof/profile?since=1h&format=folded&"+filter).body)
			if regexp.MustCompile(`(?m)^shop;_start;.*;price_basket;apply_discounts;spin \d+$`).MatchString(folded) != wanted {
				t.Errorf("%s:\n%.2000s", filter, folded)
			}
			svg := e.get(t, "/debug/pprof/profile?since=1h&format=svg&"+filter).body
			if err := xml.Unmarshal(svg, new(struct{})); err != nil || bytes.Contains(svg, []byte("apply_discounts")) != wanted {
				t.Errorf("%s: %v", filter, err)
			}
		}
	})

	t.Run("a bad query is told the cause", func(t *testing.T) {
		for query, cause := range map[string]string{
			"second=5": "did you mean seconds", "seconds=0": "above 0", "seconds=NaN": "not a number",
			"seconds=301": "server.max_profile_duration", "since=5": "unit", "from=9&until=3": "empty",
			"seconds=1&since=1m": "either", "since=1m&since=2m": "twice", "format=png": "pprof, folded or svg",
			"selector=%7Ba": "bad selector", "from=1e300": "not a number",
		} {
			if got := e.request(t, "GET", "/debug/pprof/profile?"+query, nil); got.status != 400 || !strings.Contains(string(got.body), cause) {
				t.Errorf("%s: %d %s", query, got.status, got.body)
			}
		}
	})
}
