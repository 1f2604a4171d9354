"""The layout of the fleet's state in Redis, and the scripts that change it atomically.

baton:format          the version of this layout
baton:revision        counts admin writes
baton:audit           stream of admin writes
baton:changes         stream of the ids of robots that changed, or of EVERYTHING or PUBLICATIONS_CHANGED
baton:robots          sorted set of ids, in lexical order
baton:group:<name>    the same, of a group's robots
baton:robot:<id>      hash: key_hash, group, label, schedule (JSON of the fields that are its own), created_at, its
                      budget's tokens and tokens_at, and its statistics
baton:risks:<id>      list of recent risks, oldest first
baton:decisions:<id>  list of recent decisions, oldest first: r (remote), l (local) or x (refused), and any risk
baton:meter:<policy>  hash: the totals of its metrics
baton:key:<sha256>    the id that holds this key
baton:schedules       hash: a group's name, or FLEET, to JSON of the fields that it sets
baton:policies        hash: a served policy's name to its description (JSON)
baton:replicas        set of ids
baton:replica:<id>    hash that expires: load, and robots (both JSON)
baton:predictors      hash: a bundle's SHA-256 to its description (JSON)
baton:bundle:<hash>   list of a bundle's pieces
baton:shadow:<hash>   hash: calls that it shadowed, and the total of its disagreements
baton:publications    JSON list, oldest first
baton:upload:<token>  a bundle on its way in, which expires

Format 1 had no groups, and a robot's schedule held every field.
"""

FORMAT = "2"
FORMAT_KEY, REVISION, AUDIT, CHANGES = "baton:format", "baton:revision", "baton:audit", "baton:changes"
ROBOTS, SCHEDULES, POLICIES, REPLICAS = "baton:robots", "baton:schedules", "baton:policies", "baton:replicas"
PREDICTORS, PUBLICATIONS = "baton:predictors", "baton:publications"
GROUP, ROBOT, RISKS, KEY, REPLICA = "baton:group:", "baton:robot:", "baton:risks:", "baton:key:", "baton:replica:"
BUNDLE, SHADOW, UPLOAD = "baton:bundle:", "baton:shadow:", "baton:upload:"
DECISIONS, METER = "baton:decisions:", "baton:meter:"
# None of these can be a name.
FLEET, EVERYTHING, PUBLICATIONS_CHANGED = "*fleet", "*", "*publications"
RECENT_RISKS = 256
KEPT_ENTRIES = 100_000

# ARGV: the revision that the caller read, and a JSON list of commands
COMMIT = f"""
if (redis.call('GET', '{REVISION}') or '0') ~= ARGV[1] then return 0 end
redis.call('INCR', '{REVISION}')
redis.call('SET', '{FORMAT_KEY}', '{FORMAT}', 'NX') -- it is missing if Redis was emptied under a running service
for _, command in ipairs(cjson.decode(ARGV[2])) do redis.call(unpack(command)) end
return 1
"""

# ARGV: a key's hash. Returns its robot's id and the schedules of the fleet, its group and itself, or nil.
AUTHENTICATE = f"""
local id = redis.call('GET', '{KEY}' .. ARGV[1])
if not id then return false end
local robot = redis.call('HMGET', '{ROBOT}' .. id, 'group', 'schedule')
if not robot[2] then return false end
local shared = redis.call('HMGET', '{SCHEDULES}', '{FLEET}', robot[1] or '')
return {{id, shared[1] or '{{}}', shared[2] or '{{}}', robot[2]}}
"""

# ARGV: whether to read risks, then ids. Returns JSON, which Python reads far sooner than a nested reply.
READ_ROBOTS = f"""
local found = {{}}
for i = 2, #ARGV do
    local pairs, robot = redis.call('HGETALL', '{ROBOT}' .. ARGV[i]), {{id = ARGV[i]}}
    for j = 1, #pairs, 2 do robot[pairs[j]] = pairs[j + 1] end
    if ARGV[1] == '1' then robot.risks = table.concat(redis.call('LRANGE', '{RISKS}' .. ARGV[i], 0, -1), ',') end
    if #pairs > 0 then found[#found + 1] = cjson.encode(robot) end
end
return '[' .. table.concat(found, ',') .. ']'
"""

# A token bucket on Redis's clock, which all replicas share.
# ARGV: id, key hash, tokens a second, burst, tokens owed (or refunded, if negative), whether to take one more
# Returns whether it could, and the tokens left; or nil if the key is no longer the robot's.
SPEND = f"""
local key, per_s, burst = '{ROBOT}' .. ARGV[1], tonumber(ARGV[3]), tonumber(ARGV[4])
local robot = redis.call('HMGET', key, 'key_hash', 'tokens', 'tokens_at')
if robot[1] ~= ARGV[2] then return false end
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local earned = math.max(0, now - (tonumber(robot[3]) or now)) * per_s
local tokens = math.max(0, math.min(burst, (tonumber(robot[2]) or burst) + earned - ARGV[5]))
local taken = ARGV[6] == '1' and tokens >= 1 and 1 or 0
redis.call('HSET', key, 'tokens', tokens - taken, 'tokens_at', string.format('%.6f', now))
return {{taken, tostring(tokens - taken)}}
"""

# ARGV: a JSON list of [id, key hash, {counter: what to add}, {field: value}, [risk], [decision]]
RECORD = f"""
for _, entry in ipairs(cjson.decode(ARGV[1])) do
    local key = '{ROBOT}' .. entry[1]
    if redis.call('HGET', key, 'key_hash') == entry[2] then
        for counter, more in pairs(entry[3]) do redis.call('HINCRBY', key, counter, more) end
        for field, value in pairs(entry[4]) do redis.call('HSET', key, field, value) end
        for list, items in pairs({{['{RISKS}'] = entry[5], ['{DECISIONS}'] = entry[6]}}) do
            if #items > 0 then
                redis.call('RPUSH', list .. entry[1], unpack(items))
                redis.call('LTRIM', list .. entry[1], -{RECENT_RISKS}, -1)
            end
        end
    end
end
"""

# ARGV: a policy's name, and JSON of {field: what to add}
ADD_TO_METER = f"""
for field, more in pairs(cjson.decode(ARGV[2])) do redis.call('HINCRBYFLOAT', '{METER}' .. ARGV[1], field, more) end
"""

# ARGV: a bundle's hash, calls, the total of their disagreements
ADD_SHADOWING = f"""
if redis.call('HEXISTS', '{PREDICTORS}', ARGV[1]) == 0 then return end
redis.call('HINCRBY', '{SHADOW}' .. ARGV[1], 'calls', ARGV[2])
redis.call('HINCRBYFLOAT', '{SHADOW}' .. ARGV[1], 'total', ARGV[3])
"""

# ARGV: the field to read of each replica that is alive
READ_REPLICAS = f"""
local found = {{}}
for _, id in ipairs(redis.call('SMEMBERS', '{REPLICAS}')) do
    local value = redis.call('HGET', '{REPLICA}' .. id, ARGV[1])
    if value then found[#found + 1] = value else redis.call('SREM', '{REPLICAS}', id) end
end
return found
"""
