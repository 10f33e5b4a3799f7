// Package interop checks pilotlight against the real clients of each of its protocols.
package interop

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// How long anything may take on a slow and busy machine.
const patience = 120 * time.Second

// The built workload, whose process name is "shop".
var shop string

func TestMain(m *testing.M) {
	directory, err := os.MkdirTemp("", "pilotlight-interop")
	if err != nil {
		panic(err)
	}
	shop = filepath.Join(directory, "shop")
	build := exec.Command("gcc", "-O2", "-g", "-Wall", "-Werror", "-fno-optimize-sibling-calls",
		"-fno-reorder-blocks-and-partition", "-Wl,--build-id", "-o", shop, "testdata/shop.c")
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, output))
	}
	code := m.Run()
	os.RemoveAll(directory)
	os.Exit(code)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func writeFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	check(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

var addressesTried atomic.Int64

// For servers that cannot take port 0. Below the ephemeral range no connection takes the port first,
// and none is given out twice.
func freeAddress() string {
	for {
		address := fmt.Sprint("127.0.0.1:", 20000+(int64(os.Getpid())*100+addressesTried.Add(1))%10000)
		if listener, err := net.Listen("tcp", address); err == nil && listener.Close() == nil {
			return address
		}
	}
}

type output struct {
	lock  sync.Mutex
	bytes bytes.Buffer
}

func (o *output) Write(more []byte) (int, error) {
	o.lock.Lock()
	defer o.lock.Unlock()
	return o.bytes.Write(more)
}

func (o *output) String() string {
	o.lock.Lock()
	defer o.lock.Unlock()
	return o.bytes.String()
}

// A child that is killed when its test ends, and whose output is shown if that failed.
type process struct {
	command *exec.Cmd
	stdin   io.Writer
	output  *output
	exited  chan struct{}
}

func spawn(t *testing.T, command *exec.Cmd) *process {
	t.Helper()
	stdin, err := command.StdinPipe()
	check(t, err)
	child := &process{command, stdin, &output{}, make(chan struct{})}
	command.Stdout, command.Stderr = child.output, child.output
	check(t, command.Start())
	go func() {
		command.Wait()
		close(child.exited)
	}()
	t.Cleanup(func() {
		command.Process.Kill()
		<-child.exited
		if t.Failed() {
			t.Logf("%s:\n%s", command, child.output)
		}
	})
	return child
}

func (p *process) exitCode(t *testing.T) int {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(patience):
		t.Fatalf("%s did not exit", p.command)
	}
	return p.command.ProcessState.ExitCode()
}

func (p *process) terminate(t *testing.T) {
	t.Helper()
	check(t, p.command.Process.Signal(syscall.SIGTERM))
	if code := p.exitCode(t); code != 0 {
		t.Fatalf("exit code %d after SIGTERM", code)
	}
}

// A `pilotlight serve` whose only target is a shop of its own.
type exporter struct {
	*process
	shop    *process
	url     string
	address string
	client  *http.Client
}

type setup struct {
	config      string
	environment []string
	// The shop's; "run" by default.
	mode string
	// In place of the shop.
	target *exec.Cmd
	client *http.Client
}

// The config of most tests: short windows, many samples, and no limit that a busy machine could trip.
func usualConfig() string {
	return fmt.Sprintf(`
node: test-node
window: 1s
cpu: {frequency: 199}
offcpu: {enabled: true}
limits: {cpu: off, cpu_per_core: off, memory: 512MiB}
probes: [{function: wait_for_disk, binary: %q, slow: 2ms}]
`, shop)
}

func serveCommand(t *testing.T, config string, target int) *exec.Cmd {
	t.Helper()
	binary := os.Getenv("PILOTLIGHT_BIN")
	if binary == "" {
		t.Fatal("PILOTLIGHT_BIN is not set; use tests/interop/run")
	}
	command := exec.Command(binary, "serve", "--listen", "127.0.0.1:0", "--pid", strconv.Itoa(target),
		"--config", writeFile(t, "pilotlight.yml", config))
	// Without the caller's OTEL_* variables.
	command.Env = []string{"PATH=" + os.Getenv("PATH")}
	return command
}

var listening = regexp.MustCompile(`listening on (https?://([0-9.:]+))\D`)

func start(t *testing.T, with setup) *exporter {
	t.Helper()
	if with.mode == "" {
		with.mode = "run"
	}
	if with.client == nil {
		with.client = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	}
	if with.target == nil {
		with.target = exec.Command(shop, with.mode)
	}
	workload := spawn(t, with.target)
	command := serveCommand(t, with.config, workload.command.Process.Pid)
	command.Env = append(command.Env, with.environment...)
	serve := spawn(t, command)
	var found []string
	eventually(t, "the address", func() bool {
		select {
		case <-serve.exited:
			t.Fatal("serve exited")
		default:
		}
		found = listening.FindStringSubmatch(serve.output.String())
		return found != nil
	})
	e := &exporter{serve, workload, found[1], found[2], with.client}
	eventually(t, "readiness", func() bool { return e.request(t, "GET", "/-/ready", nil).status == 200 })
	return e
}

type answer struct {
	status int
	header http.Header
	body   []byte
}

// Headers are given as name, value, name, value.
func (e *exporter) try(method, path string, body []byte, headers ...string) (answer, error) {
	request, err := http.NewRequest(method, e.url+path, bytes.NewReader(body))
	if err != nil {
		return answer{}, err
	}
	for index := 0; index < len(headers); index += 2 {
		request.Header.Set(headers[index], headers[index+1])
	}
	response, err := e.client.Do(request)
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, response.Header, content}, err
}

func (e *exporter) request(t *testing.T, method, path string, body []byte, headers ...string) answer {
	t.Helper()
	got, err := e.try(method, path, body, headers...)
	check(t, err)
	return got
}

func (e *exporter) get(t *testing.T, path string, headers ...string) answer {
	t.Helper()
	got := e.request(t, "GET", path, nil, headers...)
	if got.status != 200 {
		t.Fatalf("GET %s: %d %s", path, got.status, got.body)
	}
	return got
}

// The sum of the series of that name whose text contains all of `parts`, such as `sink="pyroscope"`.
func (e *exporter) metric(t *testing.T, name string, parts ...string) (sum float64) {
	t.Helper()
	found := false
lines:
	for line := range strings.SplitSeq(string(e.get(t, "/metrics").body), "\n") {
		if !strings.HasPrefix(line, name+"{") && !strings.HasPrefix(line, name+" ") {
			continue
		}
		for _, part := range parts {
			if !strings.Contains(line, part) {
				continue lines
			}
		}
		value, err := strconv.ParseFloat(line[strings.LastIndex(line, " ")+1:], 64)
		check(t, err)
		sum, found = sum+value, true
	}
	if !found {
		t.Fatalf("no series %s %v", name, parts)
	}
	return sum
}
