function builders.pacer()
  local pacer = {}
  local UNLIMITED, SLACK, LONGEST_BACKOFF, OUTAGE, REGAIN = 2000, 0.025, 45, 20, 20
  local HORIZON, DOUBTFUL, GUESSED, LONGEST_GAP, CAUTION = 400, 40, 16, 3600, 0.2
  local DOUBTS, LEEWAY, STRAYS_LAST = 4, 4, 4000

  function pacer.new()
    local p = { rate = 1 }
    local numbers = 'next_at sent_at blocked_until recent latency strikes cut backoff refused_at '
      .. 'downtime longest_downtime trip longest_asked plateau horizon progress best since count '
      .. 'measured doubts doubted_calls stray_share leeway'
    for field in numbers:gmatch('%S+') do p[field] = 0 end
    return p
  end

  local function gap_of(p)
    return p.rate > 0 and 1 / p.rate or 0
  end

  local function slowest(p)
    return 1 / min(p.longest_asked > 0 and p.longest_asked or LONGEST_GAP, LONGEST_GAP)
  end

  local function follow_curve(p, fastest)
    local past = p.progress - 1
    p.rate = p.plateau * (1 + 0.15 * past * past * past + 0.01 * p.progress)
    p.rate = max(min(p.rate, fastest or math.huge), slowest(p))
    if p.rate > 1000 * p.plateau then p.rate, p.plateau, p.best, p.measured = 0, 0, 0, 0 end
  end

  function pacer.wait(p, at, calls_ahead, flying)
    local due = p.blocked_until
    if p.strikes > 0 then
      if flying > 0 and p.is_probing then due = max(due, p.sent_at + max(1, p.backoff)) end
    elseif p.rate > 0 and (p.plateau > 0 or flying > 0) then
      local gap = 1 / p.rate
      local is_overdue = p.is_tight and flying > 0 and p.latency < gap
      due = max(due, p.next_at + gap * (calls_ahead + (is_overdue and 1 or 0)))
    end
    return due - at
  end

  function pacer.send(p, at)
    local gap, idle = gap_of(p), at - max(p.next_at, p.blocked_until, p.sent_at)
    if p.strikes == 0 then
      if idle > max(1, 2 * gap) then
        p.since = p.since + idle
      elseif p.plateau > 0 then
        p.progress = p.progress + (p.progress > 2 and p.is_sure and 3 or 1) / p.horizon
        if p.rate < 0.8 * p.best then p.progress = p.progress + gap / REGAIN end
        local is_cautious = p.longest_asked > 0 and p.best > 0
        follow_curve(p, is_cautious and p.rate + CAUTION / max(1, p.downtime))
      elseif p.rate > 0 and p.sent_at < at then
        p.rate = p.rate + 0.25
      end
      p.recent = p.recent * max(0, 1 - (at - p.sent_at)) + 1
    end
    if gap > 0 then
      local earliest = at - (p.is_tight and 0 or min(SLACK, at))
      p.next_at = min(max(p.next_at, earliest) + gap, at + gap + SLACK)
    end
    p.sent_at, p.is_probing = at, true
  end

  local function time(p, latency)
    p.latency, p.has_heard = p.latency + (latency - p.latency) / (p.has_heard and 8 or 1), true
  end

  local function measure(p, count, span, is_brief)
    local before, measured = p.measured, max(count, 1) / max(span, 0.001)
    local horizon = min(HORIZON, DOUBTFUL + 8 * count)
    local guessed = measured > 1 and GUESSED or horizon
    p.measured = measured
    if p.plateau == 0 then
      p.is_tight = count <= 2
      if p.is_tight then return measured, guessed end
      if is_brief then return max(measured, p.recent > 50 and 0.4 * p.recent or 0), DOUBTFUL end
      local can_spare_refusals = measured > 1 or p.longest_asked > 0 and count >= 30
      return measured, can_spare_refusals and 2 * DOUBTFUL or horizon
    end
    if p.longest_asked > 0 and p.rate > measured and not p.is_tight then
      return math.sqrt(p.rate * math.sqrt(p.rate * measured)), horizon
    end
    if count < 10 and not p.is_tight then
      return math.sqrt(measured * min(max(before, measured), 3 * measured)), horizon
    end
    if count < 10 then return measured, max(guessed, p.horizon / 4) end
    if not is_brief then
      local lag = p.progress > 2.5 and max(1, p.rate / measured) or 1
      return measured * math.sqrt(math.sqrt(lag)), horizon
    end
    if p.is_tight then return max(measured, 0.97 * p.rate), horizon end
    if p.progress > 2.5 and p.is_sure then return max(measured, 0.7 * p.rate), 3 * DOUBTFUL end
    return measured + min(max(0, p.rate - measured), measured / 3) / 4, horizon
  end

  local function doubt(p, count, may_be_stray)
    if not may_be_stray or p.progress >= 1 or p.plateau == 0 then
      p.doubts, p.doubted_calls = p.doubts / 2, p.doubted_calls / 2
      return false
    end
    p.doubts = p.doubts + min(1, count / 10) / (p.is_tight and 2 or 1)
    p.doubted_calls = p.doubted_calls + count
    if p.doubts < DOUBTS then return false end
    p.stray_share, p.leeway = p.doubts / p.doubted_calls, LEEWAY
    p.doubts, p.doubted_calls = 0, 0
    return true
  end

  local function recover(p, left_at)
    local strikes = p.strikes
    p.strikes = 0
    if not p.is_lesson then return end
    local downtime, span, count = left_at - p.refused_at, left_at - p.since, p.count
    local is_brief = strikes == 1 and downtime < 2 + span / 20
    local may_be_stray = p.is_bare and strikes <= 2
    if may_be_stray and p.leeway >= strikes then
      p.leeway = p.leeway - strikes
      return
    end
    p.since, p.count = left_at, 0
    local lost = downtime * (p.rate > 0 and p.rate or UNLIMITED)
    local had_outage = p.had_outage
    p.had_outage = strikes > 3 and downtime > max(OUTAGE, 3 * p.longest_downtime) and lost > 20
    if p.had_outage and not had_outage then return end
    p.longest_downtime = max(p.longest_downtime, downtime)
    if p.measured == 0 and not had_outage and downtime >= 1 and count < min(50, 2 * span) then
      p.rate, p.measured = 1, max(count, 1) / span
      return
    end
    local is_first, finds_strays = p.plateau == 0, doubt(p, count, may_be_stray)
    local earlier = p.is_sure and p.plateau > 1 and not is_brief and p.plateau or p.best / 2
    local plateau, horizon = measure(p, count, span, is_brief)
    p.plateau, p.is_sure = max(plateau, slowest(p)), horizon >= HORIZON
    p.best = max(p.is_sure and p.plateau or 0, earlier)
    local costly = (p.longest_asked > 0 and 20 or 3) * p.plateau * downtime
    p.horizon = max(horizon * max(1, p.plateau * p.trip / 4), min(count, costly))
    p.progress, p.downtime = is_first and plateau > 1 and 1 or 0, downtime
    if finds_strays then p.progress = 2.7 end
    follow_curve(p)
    p.next_at = left_at + 1 / p.rate
  end

  function pacer.accepted(p, at, left_at, number, shows_quotas)
    time(p, at - left_at)
    if p.strikes > 0 and number > p.cut then
      recover(p, left_at)
    elseif p.rate > 0 and p.plateau == 0 and p.strikes == 0 then
      local step = min(20, max(1, 0.1 / max(p.latency, 0.001)))
      p.rate = 1.005 * p.rate + (shows_quotas and 2 * step or min(step, 2))
      p.next_at = min(p.next_at, p.sent_at + 1 / p.rate)
      if p.rate > UNLIMITED then p.rate = 0 end
    end
    p.count = p.count + 1
    if p.stray_share > 0 then
      p.leeway = min(LEEWAY, p.leeway + 2 * p.stray_share)
      p.stray_share = p.stray_share * (1 - 1 / STRAYS_LAST)
    end
    if p.is_tight and p.rate > 0 and p.latency * p.rate < 1 then
      p.next_at = max(p.next_at, at - p.latency * p.latency * p.rate + 1 / p.rate)
    end
  end

  local function first_backoff(p, at, gap)
    if p.plateau == 0 then return max(0.2, p.latency, min(1, p.count / 50)) end
    return max(gap, min(p.downtime / 2, (at - p.since) / 50), 0.02)
  end

  function pacer.refused(p, at, left_at, number, sent, asked, is_explained)
    time(p, at - left_at)
    if asked > 0 then
      p.blocked_until = max(p.blocked_until, at + asked)
      local waited = p.strikes > 0 and number > p.cut and at - p.refused_at or 0
      if p.plateau > 0 and p.strikes == 0 and asked < gap_of(p) then waited = gap_of(p) end
      p.longest_asked = max(p.longest_asked, waited + asked)
    end
    if number <= p.cut then return end
    if p.strikes > 0 then
      p.backoff = min(2 * p.backoff, max(LONGEST_BACKOFF, gap_of(p)))
    else
      p.refused_at, p.is_lesson = at, false
      p.backoff = is_explained and 0.05 or first_backoff(p, at, gap_of(p))
    end
    p.strikes, p.cut, p.is_probing = p.strikes + 1, sent, false
    p.trip, p.is_bare = at - left_at, asked == 0
    p.is_lesson = p.is_lesson or not is_explained
    if asked == 0 or p.strikes > 2 then p.blocked_until = max(p.blocked_until, at + p.backoff) end
  end

  return pacer
end

