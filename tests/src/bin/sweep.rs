//! Probes the most delicate kernel functions, and many at random, in the ways that take the most locks.
//! The kernel passes if it lives to the end; `tests/sweep/run` makes it panic when it hangs or warns.

use std::{
    collections::BTreeSet,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    process::Command,
    thread,
    time::Duration,
};

use pilotlight_tests::{Process, Signal, assert_in_guest, eventually_within, http, pilotlight, sh};

/// Each group's functions: the start of a name, with `$` where that is all of it.
const GROUPS: [(&str, &str); 6] = [
    (
        "locks",
        "_raw_ mutex_lock$ mutex_unlock$ mutex_trylock$ __mutex_lock_slowpath mutex_spin_on_owner osq_ \
         down_read$ down_write$ up_read$ up_write$ rwsem_ queued_ __pv_queued kvm_wait raw_spin_rq_ lock_timer_base \
         lock_hrtimer_base __lock_sock$ lock_sock_nested __local_bh_ lockref_get$ task_rq_lock folio_unlock",
    ),
    (
        "rcu",
        "__rcu_read_ rcu_note_context_switch rcu_sched_clock_irq rcu_core$ rcu_do_batch rcu_all_qs rcu_qs$ \
         call_rcu$ __call_rcu_common synchronize_rcu$ synchronize_rcu_expedited rcu_exp_handler rcu_report_qs_rnp \
         rcu_preempt_deferred_qs rcu_segcblist_enqueue note_gp_changes __srcu_read_ rcu_needs_cpu ct_",
    ),
    (
        "scheduler",
        "schedule$ __schedule$ schedule_idle schedule_tail __switch_to finish_task_switch try_to_wake_up \
         ttwu_do_activate pick_next_task_fair enqueue_task_fair dequeue_task_fair update_curr$ update_rq_clock$ \
         scheduler_tick sched_tick$ resched_curr$ __cond_resched$ preempt_ migrate_disable migrate_enable do_idle \
         switch_mm_irqs_off arch_cpu_idle default_idle tick_nohz_idle_ do_exit$ do_task_dead wake_up_new_task \
         __wake_up$ __wake_up_common$ ep_poll_callback sched_clock",
    ),
    (
        "allocators",
        "__kmalloc$ __kmalloc_noprof kmem_cache_alloc$ kmem_cache_alloc_noprof kmem_cache_free$ kfree$ \
         ___slab_alloc __slab_free __alloc_pages$ __alloc_pages_noprof get_page_from_freelist free_unref_page \
         rmqueue __free_pages$ alloc_vmap_area find_vmap_area __find_vmap_area vfree$ pcpu_alloc$ pcpu_alloc_noprof \
         try_charge_memcg __mod_memcg_lruvec_state __alloc_skb bpf_mem_ unit_alloc",
    ),
    (
        "interrupts",
        "irq_enter irq_exit irqentry_ __irq_exit_rcu __common_interrupt handle_edge_irq handle_irq_event \
         __sysvec_ hrtimer_interrupt __hrtimer_run_queues tick_sched_ tick_nohz_handler tick_irq_enter \
         __do_softirq handle_softirqs do_softirq$ raise_softirq __raise_softirq_irqoff irq_work_ __irq_work_ \
         arch_irq_work_raise native_apic_mem_ default_send_IPI_self lapic_next_ nmi_handle do_user_addr_fault \
         __flush_smp_call_function_queue do_sync_core text_poke_bp notify_die syscall_exit_work ktime_get$",
    ),
    (
        "helpers",
        "htab_map_ alloc_htab_elem free_htab_elem pcpu_freelist_ __pcpu_freelist_ queue_map_ bpf_ringbuf_ \
         __bpf_prog_e bpf_get_current_ bpf_get_stack __bpf_get_stack bpf_ktime_get_ns bpf_user_rnd prandom_u32_state \
         copy_from_kernel_nofault copy_from_user_nofault strncpy_from_kernel_nofault nmi_uaccess_okay read_tsc \
         __check_object_size get_perf_callchain get_callchain_entry perf_callchain_kernel unwind_ __unwind_start \
         get_stack_info __kernel_text_address kernel_text_address is_bpf_text_address bpf_ksym_find fixup_exception \
         search_exception_tables kernelmode_fixup_or_oops bad_area_nosemaphore perf_swevent_hrtimer \
         __perf_event_overflow bpf_overflow_handler bpf_prog_test_run_raw_tp bpf_map_update_value map_get_next_key",
    ),
];
const RANDOM_FUNCTIONS: usize = 300;
const LONG: Duration = Duration::from_secs(900);
const BATCH: usize = 24;
/// `lines` takes one function of this many from each group.
const LINES_STRIDE: usize = 12;
/// Forks, faults, files, sockets and timers, on both CPUs.
const LOAD: &str =
    "while :; do ls -l /proc/self/fd >/tmp/sweep.$$; echo x >/dev/udp/127.0.0.1/9; sleep 0.01; done";

fn main() {
    assert_in_guest();
    let wanted: Vec<_> = env::args().skip(1).collect();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|own| own == name);
    let all = kernel_functions();
    let mut groups: Vec<_> =
        GROUPS.iter().map(|(name, starts)| (*name, starting_with(&all, starts))).collect();
    groups.push(("random", at_random(&all)));
    groups.retain(|(name, _)| is_wanted(name));
    groups.push(("named", wanted.iter().filter(|name| all.contains(*name)).collect()));
    for (name, functions) in groups.into_iter().filter(|(_, functions)| !functions.is_empty()) {
        // The random ones are many, so each gets one mechanism.
        let is_for = |turn, batch: usize| name != "random" || batch % 2 == turn;
        let attached = [(0, "fentry"), (1, "kprobe")].map(|(turn, mechanism)| {
            let batches = functions.chunks(BATCH).enumerate().filter(|(batch, _)| is_for(turn, *batch));
            batches.map(|(_, batch)| probe(mechanism, batch)).sum::<usize>()
        });
        let spans: usize = functions.chunks(2 * BATCH).map(time_spans).sum();
        let timed = functions.iter().step_by(LINES_STRIDE).filter(|function| time_lines(function)).count();
        println!(
            "== {name}: {} functions; fentry and kprobe took {attached:?}, spans {spans}, lines {timed}",
            functions.len()
        );
        assert!(name == "named" || (!attached.contains(&0) && spans > 0), "nothing was probed");
    }
    if is_wanted("events") {
        count_events();
    }
    println!("the kernel lives");
}

fn kernel_functions() -> BTreeSet<String> {
    let function = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, "t" | "T" | "W", name] if !name.starts_with("__pfx_") && !name.contains(".cold") => {
            name.split(['.', '\t']).next().map(str::to_owned)
        }
        _ => None,
    };
    fs::read_to_string("/proc/kallsyms").expect("kallsyms").lines().filter_map(function).collect()
}

fn starting_with<'a>(all: &'a BTreeSet<String>, starts: &str) -> Vec<&'a String> {
    all.iter().filter(|name| starts.split(' ').any(|start| format!("{name}$").starts_with(start))).collect()
}

fn at_random(all: &BTreeSet<String>) -> Vec<&String> {
    let (seed, mut shuffled) = (env::var("PILOTLIGHT_SEED").ok(), Vec::from_iter(all));
    shuffled.sort_by_cached_key(|name| {
        let mut hasher = DefaultHasher::new();
        (&seed, name).hash(&mut hasher);
        hasher.finish()
    });
    shuffled.truncate(RANDOM_FUNCTIONS);
    shuffled
}

fn probe(mechanism: &str, functions: &[&String]) -> usize {
    println!("{mechanism}: {functions:?}");
    let entry = |function| format!("{{function: {function}, mechanism: {mechanism}, slow: 1us, by: [comm]}}");
    attach(&functions.iter().map(entry).collect::<Vec<_>>())
}

/// Times the way from each even function to the next.
fn time_spans(functions: &[&String]) -> usize {
    println!("spans: {functions:?}");
    let entry = |pair: &[&String]| {
        let (from, to) = (pair[0], pair[pair.len() - 1]);
        format!("{{name: {from}, from: {from}, to: {to}, slow: 1us, by: [comm]}}")
    };
    attach(&functions.chunks(2).map(entry).collect::<Vec<_>>())
}

/// Runs the probes beside the sampler, the off-CPU profile and the drop counter, and says how many were attached.
fn attach(probes: &[String]) -> usize {
    let status = serve(&format!("probes: [{}]", probes.join(", ")));
    status["probes"].as_array().expect("probes").iter().filter(|probe| probe["up"] == true).count()
}

fn time_lines(function: &str) -> bool {
    println!("lines: {function}");
    let flags = ["--blocks", "-t", "2", "--all", "-c", &format!("bash -c '{LOAD}'")];
    let mut lines = Process::spawn(pilotlight(&["lines", "kernel", function]).args(flags));
    lines.wait_within(LONG).status.success()
}

/// Every event, with stacks and split counts, and traced.
fn count_events() {
    let listed = sh("mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing
        cut -d: -f1 /sys/kernel/tracing/available_events | sort -u");
    let categories: Vec<_> = listed.lines().map(|category| format!("{category}:*")).collect();
    for batch in categories.chunks(BATCH) {
        for options in ["stacks: true, by: [comm]", "stacks: true", "by: [comm]"] {
            println!("events, {options}: {batch:?}");
            serve(&format!("events: [{{match: {batch:?}, {options}}}]"));
        }
        trace(batch);
    }
    println!("== events: {} categories", categories.len());
}

fn trace(patterns: &[String]) {
    println!("trace: {patterns:?}");
    let flags = ["-t", "2", "--all", "-c", &format!("bash -c '{LOAD}'")];
    let mut command = pilotlight(&["trace", &patterns.join(",")]);
    Process::spawn(command.args(flags)).wait_within(LONG).success();
}

/// Puts the guest under load once all is attached, and returns the status. Removing the probes is part of the test.
fn serve(config: &str) -> serde_json::Value {
    let (file, address) = (env::temp_dir().join("sweep.yml"), http::free_address());
    let usual = "default_probes: false\nlimits: {memory: 256MiB}\noffcpu: {enabled: true, min: 0s}";
    fs::write(&file, format!("listen: {address}\n{usual}\n{config}")).expect("a file");
    let mut exporter = Process::spawn(pilotlight(&["serve", "--config"]).arg(file));
    let status = eventually_within(LONG, "all to be attached", || {
        thread::sleep(Duration::from_secs(2));
        let answer = |path| http::get(address, path).ok().filter(|answer| answer.status == 200);
        let status = answer("/-/ready").and_then(|_| answer("/status")).ok_or("it is not ready")?.json();
        let is_settled =
            status["probes"].is_array() && !status["probes"].to_string().contains("attaches when it has");
        is_settled.then_some(status).ok_or("the kernel holds up a probe")
    });
    let load = [(); 2].map(|()| Process::spawn(Command::new("bash").args(["-c", LOAD])));
    thread::sleep(Duration::from_secs(3));
    exporter.signal(Signal::SIGTERM);
    thread::sleep(Duration::from_secs(1));
    drop(load);
    exporter.wait_within(LONG).success();
    status
}
