module scriptedagent

go 1.27

require github.com/a2aproject/a2a-go/v2 v2.8.0
