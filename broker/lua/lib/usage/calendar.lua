-- Months and dates in UTC, since Redis gives its scripts no os.date. A day counts from 1970-01-01.
local calendar = {}

local function days_in_year(year)
  return (year % 4 == 0 and year % 100 ~= 0 or year % 400 == 0) and 366 or 365
end

-- The first day of a day's month and that of the next, and then the year and the number of its month.
function calendar.month_of(day)
  local year, first = 1970, 0
  while first + days_in_year(year) <= day do
    year, first = year + 1, first + days_in_year(year)
  end
  for month, days in ipairs({ 31, days_in_year(year) - 337, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }) do
    if day < first + days then
      return first, first + days, year, month
    end
    first = first + days
  end
end

-- The time at which a day begins, as in 2027-02-01T00:00:00Z.
function calendar.start_of(day)
  local first, _, year, month = calendar.month_of(day)
  return string.format('%d-%02d-%02dT00:00:00Z', year, month, day - first + 1)
end

return calendar
