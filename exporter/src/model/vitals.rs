//! Whether the threads that pilotlight depends on still make progress.

use std::{
    cell::OnceCell,
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A thread that is this much later than it said has stopped making progress.
const GRACE: Duration = Duration::from_secs(30);

static PULSES: Mutex<Vec<Arc<Pulse>>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: OnceCell<Arc<Pulse>> = const { OnceCell::new() };
}

struct Pulse {
    name: &'static str,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
enum State {
    Due(Instant),
    Waiting,
    Dead,
}

/// Marks its thread as dead if it is dropped by a panic, and else forgets it.
struct Enlisted(Arc<Pulse>);

impl Drop for Enlisted {
    fn drop(&mut self) {
        if thread::panicking() {
            *self.0.state.lock() = State::Dead;
        } else {
            PULSES.lock().retain(|pulse| !Arc::ptr_eq(pulse, &self.0));
        }
    }
}

/// Starts a thread that is watched. It is to call [`expect_within`] before each wait.
pub fn spawn<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let enlisted = Enlisted(Arc::new(Pulse { name, state: Mutex::new(State::Due(Instant::now())) }));
    PULSES.lock().push(enlisted.0.clone());
    thread::Builder::new().name(name.into()).spawn(move || {
        OWN.with(|own| drop(own.set(enlisted.0.clone())));
        let result = work();
        drop(enlisted);
        result
    })
}

/// Says when the calling thread will next be heard from. `Duration::MAX` is for a wait on another that is watched.
pub fn expect_within(wait: Duration) {
    change(|_| Instant::now().checked_add(wait).map_or(State::Waiting, State::Due));
}

/// Says that the calling thread has done a step of a long job.
pub fn progress() {
    change(|state| if let State::Due(due) = state { State::Due(due.max(Instant::now())) } else { state });
}

/// What is wrong with each thread that has died or is overdue, the likeliest cause of the others first.
pub fn failures(now: Instant) -> Vec<String> {
    let failure = |pulse: &Arc<Pulse>| match (pulse.name, *pulse.state.lock()) {
        (name, State::Dead) => Some((None, format!("the {name} thread has died"))),
        (name, State::Due(due)) if now.saturating_duration_since(due) > GRACE => Some((
            Some(due),
            format!("the {name} thread has made no progress for {} s", (now - due).as_secs()),
        )),
        _ => None,
    };
    let mut failures: Vec<_> = PULSES.lock().iter().filter_map(failure).collect();
    failures.sort();
    failures.into_iter().map(|(_, text)| text).collect()
}

fn change(next: impl FnOnce(State) -> State) {
    OWN.with(|own| {
        if let Some(mut state) = own.get().map(|pulse| pulse.state.lock()) {
            *state = next(*state);
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn failure_of(name: &str, in_seconds: u64) -> Option<String> {
        failures(Instant::now() + Duration::from_secs(in_seconds))
            .into_iter()
            .find(|text| text.contains(name))
    }

    #[test]
    fn a_thread_that_panics_has_died_and_one_that_returns_has_not() {
        spawn("doomed", || panic!("on purpose")).unwrap().join().unwrap_err();
        spawn("finished", || {}).unwrap().join().unwrap();
        assert_eq!(failure_of("doomed", 0).unwrap(), "the doomed thread has died");
        assert_eq!(failure_of("finished", 3600), None);
    }

    #[test]
    fn a_thread_is_overdue_only_well_after_the_wait_that_it_announced() {
        let ((announced, heard), (_release, released)) = (mpsc::channel(), mpsc::channel::<()>());
        let work = move || {
            expect_within(Duration::from_secs(600));
            progress();
            announced.send(()).unwrap();
            released.recv()
        };
        spawn("sleeper", work).unwrap();
        heard.recv().unwrap();
        assert_eq!(failure_of("sleeper", 300), None);
        assert!(failure_of("sleeper", 700).unwrap().contains("no progress"));
    }
}
