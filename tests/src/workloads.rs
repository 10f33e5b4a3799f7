//! Programs with known answers, built from `tests/workloads/`.
//!
//! A source file names each of its builds in a comment:
//!
//! ```text
//! // build split: gcc -O2 -fomit-frame-pointer -o $OUT $SRC
//! ```
//!
//! The shell runs the command in an empty directory; `$OUT` is the build's name in there.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use nix::fcntl::{Flock, FlockArg};
use tempfile::TempDir;

use crate::{Process, checkout, run, target_dir};

static RECIPES: LazyLock<Vec<Recipe>> = LazyLock::new(recipes);

/// The path of the named build, which is made now unless it is up to date.
#[track_caller]
pub fn workload(name: &str) -> PathBuf {
    let named: Vec<_> = RECIPES.iter().filter(|recipe| recipe.name == name).collect();
    match &named[..] {
        [recipe] => recipe.build(),
        [] => panic!("no file in tests/workloads has a `// build {name}: COMMAND` line"),
        _ => panic!("several workloads are called {name}: {named:#?}"),
    }
}

/// This test's own copy of the named build, under the same file name. A uprobe sees and slows every
/// process of the file that it is in, so a test that probes a program must not share it.
#[track_caller]
pub fn private_workload(name: &str) -> PathBuf {
    thread_local! {
        // Each test has a thread of its own.
        static COPIES: TempDir = TempDir::new().expect("a temporary directory");
    }
    let copy = COPIES.with(|copies| copies.path().join(name));
    if !copy.exists() {
        copy_program(workload(name), &copy);
    }
    copy
}

/// Copies a program that is to be run, over the contents of `to` if that exists. If this process wrote
/// the file, a child that another test forks meanwhile would hold it open, and exec would give ETXTBSY.
#[track_caller]
pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    run(Command::new("cp").args([from.as_ref(), to.as_ref()])).success();
}

/// Makes every build, so that no guest has to compile under emulation.
pub fn build_all() {
    for recipe in RECIPES.iter() {
        recipe.build();
    }
}

#[derive(Debug)]
struct Recipe {
    name: String,
    command: String,
    source: PathBuf,
}

impl Recipe {
    fn parse(line: &str, source: &Path) -> Option<Self> {
        let comment = line.strip_prefix("// ").or(line.strip_prefix("# "))?;
        let (name, command) = comment.strip_prefix("build ")?.split_once(": ")?;
        (!name.contains(' ')).then(|| Self {
            name: name.to_owned(),
            command: command.to_owned(),
            source: source.to_owned(),
        })
    }

    /// The source and the headers beside it; in a folder of its own, the whole folder.
    fn inputs(&self) -> Vec<PathBuf> {
        let folder = self.source.parent().expect("a file is in a directory");
        let mut files = files_under(folder);
        if folder == sources() {
            files.retain(|file| *file == self.source || file.extension() == Some("h".as_ref()));
        }
        files
    }

    fn build(&self) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        (&self.command, &self.source).hash(&mut hasher);
        for input in self.inputs() {
            fs::read(input).expect("a source file").hash(&mut hasher);
        }
        let directory =
            target_dir().join("workloads").join(format!("{}-{:016x}", self.name, hasher.finish()));
        let (output, stamp) = (directory.join(&self.name), directory.join(".built"));
        if stamp.exists() {
            return output;
        }

        fs::create_dir_all(&directory).expect("the build directory");
        let handle = File::open(&directory).expect("the build directory");
        let _lock = Flock::lock(handle, FlockArg::LockExclusive).expect("locking it");
        if !stamp.exists() {
            let mut shell = Command::new("sh");
            shell.args(["-ec", &self.command]).current_dir(&directory);
            shell.env("SRC", &self.source).env("OUT", &output);
            let finished = Process::spawn(&mut shell).wait_within(Duration::from_secs(900));
            finished.success();
            fs::write(stamp, "").expect("the build's stamp");
        }
        output
    }
}

fn sources() -> PathBuf {
    checkout().join("tests/workloads")
}

fn recipes() -> Vec<Recipe> {
    let mut recipes = Vec::new();
    for source in files_under(&sources()) {
        let text = fs::read_to_string(&source).unwrap_or_default();
        recipes.extend(text.lines().filter_map(|line| Recipe::parse(line, &source)));
    }
    recipes
}

fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        match entry.path() {
            folder if folder.is_dir() => files.extend(files_under(&folder)),
            file => files.push(file),
        }
    }
    files.sort();
    files
}
