// Calls calls_panic::shop::total 100 times, half of which panic.
//
// build calls_panic: rustc -O -D warnings -o $OUT $SRC
use std::{hint::black_box, panic};

mod shop {
    #[inline(never)]
    pub fn total(items: u32) -> u32 {
        assert!(items % 2 == 0);
        std::hint::black_box(items)
    }
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let caught = (0..100).filter(|&items| panic::catch_unwind(|| shop::total(black_box(items))).is_err());
    println!("caught {}", caught.count());
}
