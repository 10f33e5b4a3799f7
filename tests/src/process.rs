//! Child processes whose output is kept and whose life is bounded.

use std::io::Write;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait::{PATIENCE, eventually, eventually_within};

/// A running child. Dropping it kills it and its descendants, and prints the end of its output
/// if the test is failing.
pub struct Process {
    description: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts the command, with a pipe as its input and its output captured.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let capture = || NamedTempFile::new().expect("a temporary file");
        let writer = |file: &NamedTempFile| {
            let reopened = fs::File::options().append(true).open(file);
            reopened.expect("the temporary file")
        };
        let (stdout, stderr) = (capture(), capture());
        let spawned = command.stdin(Stdio::piped()).stdout(writer(&stdout)).stderr(writer(&stderr)).spawn();
        let description = format!("{command:?}");
        match spawned {
            Ok(child) => Self { description, child, stdout, stderr },
            Err(error) => panic!("cannot start {description}: {error}"),
        }
    }

    /// The process ID.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        text_of(&self.stderr)
    }

    /// Writes a line to the child's input.
    pub fn send_line(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().expect("the input is still open");
        let written = stdin.write_all(format!("{line}\n").as_bytes());
        written.expect("the child reads its input");
    }

    /// Takes the child's input; dropping it sends end of file.
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("the input is still open")
    }

    /// Whether the child has not yet exited.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("the child's status").is_none()
    }

    /// Sends a signal to the child alone.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).expect("the child exists");
    }

    /// Waits for a whole line of standard output that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_stdout(&mut self, text: &str) -> String {
        self.wait_for_line(text, Self::stdout)
    }

    /// Waits for a whole line of standard error that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> String {
        self.wait_for_line(text, Self::stderr)
    }

    #[track_caller]
    fn wait_for_line(&mut self, text: &str, stream: fn(&Self) -> String) -> String {
        eventually(&format!("{text:?} from {}", self.description), || {
            let was_running = self.is_running();
            let output = stream(self);
            let line = output.split_inclusive('\n').find(|line| line.ends_with('\n') && line.contains(text));
            assert!(was_running || line.is_some(), "{} exited without printing {text:?}", self.description);
            line.map(|line| line.trim_end().to_owned())
        })
    }

    /// Closes the child's input and waits for it to exit, for at most [`PATIENCE`].
    #[track_caller]
    pub fn wait(&mut self) -> Finished {
        self.wait_within(PATIENCE)
    }

    /// [`Self::wait`] for a child that is known to take long.
    #[track_caller]
    pub fn wait_within(&mut self, patience: Duration) -> Finished {
        self.child.stdin = None;
        let status = eventually_within(patience, &self.description, || {
            let status = self.child.try_wait().expect("the child's status");
            status.ok_or("it is still running")
        });
        Finished {
            description: self.description.clone(),
            status,
            stdout: self.stdout(),
            stdout_bytes: fs::read(&self.stdout).expect("the captured output"),
            stderr: self.stderr(),
        }
    }

    /// Sends a signal and waits for the child to exit.
    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Finished {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            kill_tree(self.pid());
            let _ = self.child.wait();
        }
        if thread::panicking() {
            eprintln!("---- {}", self.description);
            eprint!("{}", last_lines(&self.stdout(), 20));
            eprint!("{}", last_lines(&self.stderr(), 60));
        }
    }
}

/// Children stay in the test's process group, so that Ctrl-C reaches them; hence the walk.
fn kill_tree(pid: u32) {
    let process = Pid::from_raw(pid as i32);
    let _ = kill(process, Signal::SIGSTOP);
    children_of(pid).for_each(kill_tree);
    let _ = kill(process, Signal::SIGKILL);
}

/// The processes whose parent this is.
pub fn children_of(parent: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(move |&pid| parent_of(pid) == Some(parent))
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (_, after_name) = stat.rsplit_once(") ")?;
    after_name.split(' ').nth(1)?.parse().ok()
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

fn last_lines(text: &str, count: usize) -> String {
    let skipped = text.lines().count().saturating_sub(count);
    let lines = text.lines().skip(skipped);
    lines.map(|line| format!("{line:.400}\n")).collect()
}

/// A child that has exited.
#[derive(Debug)]
pub struct Finished {
    description: String,
    /// How it exited.
    pub status: ExitStatus,
    /// Its standard output, as text.
    pub stdout: String,
    /// Its standard output, for binary formats.
    pub stdout_bytes: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Asserts the exit code.
    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert!(
            self.status.code() == Some(code),
            "{} should exit {code}, but: {}\n{}{}",
            self.description,
            self.status,
            last_lines(&self.stdout, 40),
            last_lines(&self.stderr, 60),
        );
        self
    }

    /// Asserts exit code 0.
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits_with(0)
    }

    /// Standard output, parsed as JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("not JSON ({error}): {}", self.stdout))
    }
}

/// Runs a shell command when it is dropped, however the test ends.
pub struct Undo(String);

impl Undo {
    /// Keeps the command for later.
    pub fn shell(command: impl Into<String>) -> Self {
        Self(command.into())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &self.0]).status();
    }
}

/// Runs a command to its end, whatever its exit code.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).wait()
}

/// Runs a shell script under `sh -e`, asserts success, and returns its standard output.
#[track_caller]
pub fn sh(script: &str) -> String {
    let finished = run(Command::new("sh").args(["-ec", script]));
    finished.success().stdout
}
