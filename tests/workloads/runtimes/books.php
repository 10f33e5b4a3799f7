<?php
// Usage: books.php SCENE SECONDS. The scenes are those of tests/tests/host_runtimes.

class Books
{
    public function tally($count) // in tally
    {
        $total = 0; // in tally
        for ($entry = 0; $entry < $count; $entry++) { // in tally
            $total = ($total + $entry * $entry) & 0xffff; // in tally
        }
        return $total;
    }

    public function audit($count)
    {
        $total = 0;
        for ($entry = 0; $entry < $count; $entry++) {
            $total = ($total + $entry * $entry) & 0xffff;
        }
        return $total;
    }

    public function post()
    {
        $this->tally(300000); // calls tally
        $this->audit(100000);
    }

    public function rest()
    {
        usleep(SCENE === 'naps' ? 20000 : (int) (SECONDS * 1e6));
    }
}

function cpu_seconds()
{
    $usage = getrusage();
    return $usage['ru_utime.tv_sec'] + $usage['ru_utime.tv_usec'] / 1e6;
}

function serve()
{
    while (cpu_seconds() < FINISH) {
        (new Books())->post(); // calls post
    }
}

function rank($entry)
{
    return (new Books())->tally(200000);
}

function callback()
{
    while (cpu_seconds() < FINISH) {
        array_map('rank', range(1, 8));
    }
}

function pages()
{
    while (cpu_seconds() < FINISH) {
        yield (new Books())->tally(200000);
    }
}

function fetch()
{
    foreach (pages() as $page) {
        Fiber::suspend();
    }
}

function coroutines()
{
    $fiber = new Fiber('fetch');
    for ($fiber->start(); !$fiber->isTerminated(); $fiber->resume()) {
    }
}

function waits()
{
    for ($left = SCENE === 'naps' ? SECONDS / 0.02 : 1; $left > 0; $left--) {
        (new Books())->rest();
    }
}

define('SCENE', $argv[1]);
define('SECONDS', (float) $argv[2]);
echo "ready\n";
fgets(STDIN);
define('FINISH', cpu_seconds() + SECONDS);
(['chain' => 'serve', 'naps' => 'waits', 'sleep' => 'waits'][SCENE] ?? SCENE)();
echo "done\n";
fgets(STDIN);
