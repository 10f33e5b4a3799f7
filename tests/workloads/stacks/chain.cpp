// Sorts, and throws, under a known call chain: chain_cpp MILLISECONDS.
// build chain_cpp: g++ -Wall -Werror -O2 -fomit-frame-pointer -o $OUT $SRC
#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace shop {
template <typename T> struct Cart {
	std::vector<T> items;

	__attribute__((noipa)) void total(int round)
	{
		std::map<T, int> seen;
		for (int i = 0; i < 2000; i++)
			items.push_back(std::to_string(std::rand()));
		std::sort(items.begin(), items.end());
		for (const T &item : items)
			seen[item]++;
		items.clear();
		if (round % 8 == 0)
			throw std::runtime_error("declined");
	}
};

__attribute__((noipa)) void checkout(long ms)
{
	Cart<std::string> cart;
	for (int round = 0; std::clock() < ms * (CLOCKS_PER_SEC / 1000); round++) {
		try {
			cart.total(round);
		} catch (const std::runtime_error &) {
		}
	}
}
}

int main(int, char **arguments)
{
	shop::checkout(std::atol(arguments[1]));
	return 0;
}
