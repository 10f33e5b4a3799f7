# Usage: books.rb SCENE SECONDS. The scenes are those of tests/tests/host_runtimes.

class Books
  def tally(count)
    total = entry = 0
    total = (total + entry * (entry += 1)) & 0xffff while entry < count # in tally
    total
  end

  def audit(count)
    total = entry = 0
    total = (total + entry * (entry += 1)) & 0xffff while entry < count
    total
  end

  def post
    tally(30_000) # calls tally
    audit(10_000)
  end

  def rest
    sleep(SCENE == 'naps' ? 0.02 : SECONDS)
  end

  def self.open?
    Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) < FINISH
  end
end

def serve
  Books.new.post while Books.open? # calls post
end

def rank
  Books.new.tally(20_000)
end

def callback
  (1..8).sort_by { rank } while Books.open?
end

def pages
  Fiber.yield(Books.new.tally(20_000)) while Books.open?
end

def coroutines
  fiber = Fiber.new { pages }
  fiber.resume while fiber.alive?
end

def threads
  Array.new(3) { Thread.new { serve } }.each(&:join)
end

def forks
  2.times { fork { serve } }
  Process.waitall
end

def even(job)
  job.job_of_even
end

def odd(job)
  job.job_of_odd_
end

def run_job(is_even)
  job = Object.new
  job.instance_eval("def job_of_#{is_even ? 'even' : 'odd_'} = (n = 0; n += 1 while n < 5_000_000)")
  is_even ? even(job) : odd(job)
end

def churn
  (0..).each do |number|
    break unless Books.open?

    run_job(number.digits(2).sum.even?)
    GC.compact
  end
end

def waits
  (SCENE == 'naps' ? SECONDS / 0.02 : 1).to_i.times { Books.new.rest }
end

SCENE = ARGV[0]
SECONDS = ARGV[1].to_f
$stdout.sync = true
puts 'ready'
$stdin.gets
FINISH = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) + SECONDS
send({ 'chain' => :serve, 'naps' => :waits, 'sleep' => :waits }.fetch(SCENE, SCENE))
puts 'done'
$stdin.gets
