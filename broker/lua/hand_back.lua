#!lua flags=allow-oom
-- Return held tasks to the front of the queue, by their tickets. They spend no attempt.
--
-- ARGV: the holder, 1 if the tasks were in a batch that crashed and so must run alone, then
-- the tickets.
-- uses: lanes

local held = held_by(ARGV[1], '-', '+')
for at = 3, #ARGV do
  local task = held[ARGV[at]] and read_task(LINE, ARGV[at])
  if task then
    held[task.ticket] = nil
    if ARGV[2] == '1' then
      local attempts, suspicion = read_marks(task.ticket)
      write_marks(task.ticket, attempts, math.max(suspicion, ALONE))
    end
    give_back(task)
  end
end
commit()
