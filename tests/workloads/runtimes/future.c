// Looks like a CPython of a version that does not exist, and spins.
// build python_of_the_future: gcc -Wall -Werror -O2 -rdynamic -o $OUT $SRC

const unsigned long Py_Version = 0x036300f0;
static volatile unsigned long sink;

__attribute__((noipa)) void _PyEval_EvalFrameDefault(void)
{
	for (int i = 0; i < 1000000; i++)
		sink += i;
}

int main(void)
{
	for (;;)
		_PyEval_EvalFrameDefault();
}
