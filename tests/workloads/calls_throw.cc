// Calls shop::Cart::total 100 times, half of which throw, and two instances of a template 10 times each.
//
// build calls_throw: g++ -O2 -Wall -Werror -o $OUT $SRC
#include <cstdio>
#include <stdexcept>

namespace shop {
struct Cart {
	__attribute__((noipa)) int total(int items)
	{
		if (items % 2)
			throw std::runtime_error("odd");
		return items;
	}
};

template <typename T> __attribute__((noipa)) T twice(T value)
{
	return value + value;
}
}

int main()
{
	int caught = 0;

	for (int i = 0; i < 100; i++) {
		try {
			shop::Cart().total(i);
		} catch (const std::runtime_error &) {
			caught++;
		}
	}
	for (int i = 0; i < 10; i++) {
		shop::twice(i);
		shop::twice(i * 0.5);
	}
	std::printf("caught %d\n", caught);
}
