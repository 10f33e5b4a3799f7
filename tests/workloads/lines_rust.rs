// Twelve calls of a function whose control flow is known. Tests find a line by its @mark.
//
// build lines_rust: rustc -g -O --edition 2021 -o $OUT $SRC
use std::{
    hint::black_box,
    thread,
    time::{Duration, Instant},
};

#[inline(never)]
fn note_often(total: &mut u32) {
    *total = black_box(*total + 1);
}

#[inline(never)]
fn note_seldom(total: &mut u32) {
    *total = black_box(*total * 2);
}

#[inline(never)]
fn work(call: u32, total: &mut u32) -> u32 {
    let is_often = call % 3 != 0;
    if is_often {
        note_often(total); // @often
    } else {
        note_seldom(total); // @seldom
    }
    thread::sleep(Duration::from_millis(4)); // @sleep
    black_box(call)
}

fn main() {
    let (start, mut total) = (Instant::now(), 0);
    for call in 0..12 {
        black_box(work(black_box(call), &mut total));
    }
    eprintln!("took {}", start.elapsed().as_nanos());
}
