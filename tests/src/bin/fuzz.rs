//! libFuzzer around the target that `PILOTLIGHT_FUZZ` names. `tests/fuzz/run` builds and runs it.
#![no_main]

use std::{env, sync::LazyLock};

static TARGET: LazyLock<String> = LazyLock::new(|| env::var("PILOTLIGHT_FUZZ").expect("PILOTLIGHT_FUZZ"));

libfuzzer_sys::fuzz_target!(|data: &[u8]| pilotlight::fuzz::run(&TARGET, data));
