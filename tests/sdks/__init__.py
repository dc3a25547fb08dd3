"""Scripted agents on the real A2A SDKs. Start one with `launch.run_sdk_agent`.

The text of each message is a script of space-separated steps:

    work     status working
    pause    sleep 0.3 s
    sleep:N  sleep N seconds
    chunks   artifact "report" in three chunks: "one ", "two ", "three"
    data     artifact "data" with a data part and a file part
    ask      input-required with "Question N?", which ends the run
    done     completed with "Done"
    fail     failed with "It broke"
    raise    the executor raises an exception
    raise:E  the executor raises the SDK error E, one of `LiveAgent.list_error_names()`
    early    as the first step: omit the initial Task event, so the next step precedes any event
    hang     wait until the task is canceled
    hello    as the whole script: a standalone Message "Hello" and no task
    rotate   python-1 with --signed: rotate the signing key

This module imports nothing because some agents run in a separate virtual environment.
"""
