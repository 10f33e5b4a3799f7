// Calls an inherent method 10 times, a trait's 20 times, and two instances of a generic one 30 times.
// build methods_default: rustc -O -o $OUT $SRC
// build methods_v0: rustc -O -C symbol-mangling-version=v0 -o $OUT $SRC
#![crate_name = "shop"]

use std::hint::black_box;

struct Till(u64);
struct Shelf<T>(T);

trait Count {
    fn count(&self) -> u64;
}

impl Till {
    #[inline(never)]
    fn open(&self) -> u64 {
        black_box(self.0 + 1)
    }
}

impl Count for Till {
    #[inline(never)]
    fn count(&self) -> u64 {
        black_box(self.0 + 2)
    }
}

impl<T: Copy> Shelf<T> {
    #[inline(never)]
    fn take(&self) -> T {
        black_box(self.0)
    }
}

fn main() {
    for round in 0..10 {
        let till = || black_box(Till(round));
        black_box((till().open(), till().count(), till().count()));
        black_box((
            black_box(Shelf(1u16)).take(),
            black_box(Shelf(2u16)).take(),
            black_box(Shelf(3f32)).take(),
        ));
    }
}
