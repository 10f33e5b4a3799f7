// Fills maps on two threads, under a known call chain: chain_rust ROUNDS.
// build chain_rust: rustc --edition 2024 -O -D warnings --crate-name chain -o $OUT $SRC

use std::{collections::BTreeMap, hint::black_box};

#[inline(never)]
fn inner(round: u64) -> usize {
    (0..2000u64)
        .map(|key| (key.wrapping_mul(round * 7919) % 1009, key.to_string()))
        .collect::<BTreeMap<_, _>>()
        .len()
}

#[inline(never)]
fn outer(rounds: u64) -> usize {
    (0..rounds).map(|round| black_box(inner(round))).sum()
}

fn main() {
    let rounds: u64 = std::env::args().nth(1).and_then(|rounds| rounds.parse().ok()).unwrap_or(1);
    let other = std::thread::spawn(move || black_box(outer(rounds)));
    black_box((outer(rounds), other.join().is_ok()));
}
