//! The functions of Python, Java, Node, Ruby and PHP programs with known call chains.
//!
//! Each workload in `tests/workloads/runtimes/` says `ready`, waits for a line, plays a scene for an amount of CPU
//! time, says `done`, and waits again. `PILOTLIGHT_PYTHON` and its like name another program to run it with.

mod books;
mod exporter;
mod scenes;

use self::books::{JVM, NODE, PHP, PYTHON, RUBY};

/// Makes a module for a runtime, with a test for each of these scenes.
macro_rules! scenes {
    ($module:ident, $runtime:ident: $($scene:ident),*) => {
        mod $module {
            $(#[test]
            fn $scene() {
                crate::scenes::$scene(&super::$runtime);
            })*
            #[test]
            fn the_known_chain_and_split_are_found() {
                crate::scenes::the_known_chain_and_split_are_found(&super::$runtime);
            }
            #[test]
            fn a_busy_target_is_named_from_its_first_sample() {
                crate::scenes::a_busy_target_is_named_from_its_first_sample(&super::$runtime);
            }
            #[test]
            fn native_code_that_calls_back_lies_between_its_callers() {
                crate::scenes::native_code_that_calls_back_lies_between_its_callers(&super::$runtime);
            }
            #[test]
            fn waits_have_the_chain_while_they_last_and_when_they_end() {
                crate::scenes::waits_have_the_chain_while_they_last_and_when_they_end(&super::$runtime);
            }
        }
    };
}

scenes!(python, PYTHON: every_thread_is_named, forked_workers_are_named, coroutines_are_named, reused_addresses_give_no_wrong_name,
    a_greenlet_has_a_whole_stack_of_its_own, modules_at_one_address_keep_their_files);
scenes!(jvm, JVM: every_thread_is_named, reused_addresses_give_no_wrong_name, a_name_may_have_any_letter);
scenes!(node, NODE: every_thread_is_named, coroutines_are_named, reused_addresses_give_no_wrong_name);
scenes!(ruby, RUBY: every_thread_is_named, forked_workers_are_named, coroutines_are_named, reused_addresses_give_no_wrong_name, compiled_code_is_passed);
scenes!(php, PHP: coroutines_are_named, compiled_code_is_passed);
