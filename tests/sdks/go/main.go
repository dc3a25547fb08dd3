// A scripted agent on a2a-go. The steps of a script are listed in ../__init__.py.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"iter"
	"log"
	"maps"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/a2aproject/a2a-go/v2/a2asrv/push"
	"github.com/a2aproject/a2a-go/v2/a2asrv/taskstore"
)

var sdkErrors = map[string]error{
	"ParseError":                   a2a.ErrParseError,
	"InvalidRequest":               a2a.ErrInvalidRequest,
	"MethodNotFound":               a2a.ErrMethodNotFound,
	"InvalidParams":                a2a.ErrInvalidParams,
	"InternalError":                a2a.ErrInternalError,
	"ServerError":                  a2a.ErrServerError,
	"TaskNotFound":                 a2a.ErrTaskNotFound,
	"TaskNotCancelable":            a2a.ErrTaskNotCancelable,
	"PushNotificationNotSupported": a2a.ErrPushNotificationNotSupported,
	"UnsupportedOperation":         a2a.ErrUnsupportedOperation,
	"UnsupportedContentType":       a2a.ErrUnsupportedContentType,
	"InvalidAgentResponse":         a2a.ErrInvalidAgentResponse,
	"ExtendedCardNotConfigured":    a2a.ErrExtendedCardNotConfigured,
	"ExtensionSupportRequired":     a2a.ErrExtensionSupportRequired,
	"VersionNotSupported":          a2a.ErrVersionNotSupported,
	"Unauthenticated":              a2a.ErrUnauthenticated,
	"Unauthorized":                 a2a.ErrUnauthorized,
}

type executor struct {
	mutex          sync.Mutex
	runs           []map[string]string
	questionCounts map[a2a.TaskID]int
}

func (e *executor) Execute(ctx context.Context, task *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		script := task.Message.Parts[0].Text()
		e.recordRun(task, script)
		if script == "hello" {
			yield(a2a.NewMessage(a2a.MessageRoleAgent, a2a.NewTextPart("Hello")), nil)
			return
		}
		var initialEvents []a2a.Event
		if task.StoredTask == nil && !strings.HasPrefix(script, "early") {
			initialEvents = append(initialEvents, a2a.NewSubmittedTask(task, task.Message))
		}
		publish := func(events []a2a.Event) bool {
			return !slices.ContainsFunc(events, func(event a2a.Event) bool { return !yield(event, nil) })
		}
		if !publish(initialEvents) {
			return
		}
		for step := range strings.FieldsSeq(script) {
			events, err := e.runStep(ctx, task, step)
			if err != nil {
				yield(nil, err)
			}
			if err != nil || !publish(events) {
				return
			}
		}
	}
}

func (e *executor) Cancel(_ context.Context, task *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		yield(a2a.NewStatusUpdateEvent(task, a2a.TaskStateCanceled, nil), nil)
	}
}

func (e *executor) runStep(ctx context.Context, task *a2asrv.ExecutorContext, step string) ([]a2a.Event, error) {
	buildStatus := func(state a2a.TaskState, text string) ([]a2a.Event, error) {
		message := a2a.NewMessageForTask(a2a.MessageRoleAgent, task, a2a.NewTextPart(text))
		return []a2a.Event{a2a.NewStatusUpdateEvent(task, state, message)}, nil
	}
	name, argument, _ := strings.Cut(step, ":")
	switch name {
	case "early":
	case "pause":
		time.Sleep(300 * time.Millisecond)
	case "sleep":
		duration, err := time.ParseDuration(argument + "s")
		time.Sleep(duration)
		return nil, err
	case "work":
		return []a2a.Event{a2a.NewStatusUpdateEvent(task, a2a.TaskStateWorking, nil)}, nil
	case "chunks":
		var events []a2a.Event
		for index, text := range []string{"one ", "two ", "three"} {
			event := a2a.NewArtifactUpdateEvent(task, "report", a2a.NewTextPart(text))
			event.Append, event.LastChunk = index > 0, index == 2
			events = append(events, event)
		}
		return events, nil
	case "data":
		data := a2a.NewDataPart(map[string]any{"count": 3, "snake_key": "héllo"})
		return []a2a.Event{a2a.NewArtifactEvent(task, data, a2a.NewRawPart([]byte{0xfb, 0xff, 0}))}, nil
	case "ask":
		return buildStatus(a2a.TaskStateInputRequired, e.nextQuestion(task.TaskID))
	case "done":
		return buildStatus(a2a.TaskStateCompleted, "Done")
	case "fail":
		return buildStatus(a2a.TaskStateFailed, "It broke")
	case "hang":
		<-ctx.Done()
	case "raise":
		if err, isSDKError := sdkErrors[argument]; isSDKError {
			return nil, err
		}
		return nil, errors.New("the script raised an error")
	default:
		return nil, fmt.Errorf("unknown step %q", step)
	}
	return nil, nil
}

func (e *executor) recordRun(task *a2asrv.ExecutorContext, text string) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	run := map[string]string{"messageId": task.Message.ID, "taskId": string(task.TaskID), "text": text}
	e.runs = append(e.runs, run)
}

func (e *executor) nextQuestion(taskID a2a.TaskID) string {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.questionCounts[taskID]++
	return fmt.Sprintf("Question %d?", e.questionCounts[taskID])
}

func (e *executor) listRuns(writer http.ResponseWriter, _ *http.Request) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	writeJSON(writer, e.runs)
}

func writeJSON(writer http.ResponseWriter, value any) {
	if err := json.NewEncoder(writer).Encode(value); err != nil {
		log.Print(err)
	}
}

// rejectAllCalls is the authentication of an agent for which the caller's token has expired.
type rejectAllCalls struct {
	a2asrv.PassthroughCallInterceptor
}

func (rejectAllCalls) Before(ctx context.Context, _ *a2asrv.CallContext, _ *a2asrv.Request) (context.Context, any, error) {
	return ctx, nil, a2a.ErrUnauthenticated
}

func main() {
	binding := flag.String("binding", "jsonrpc", "jsonrpc or rest")
	noSender := flag.Bool("no-sender", false, "keep the SDK's default, which never pushes to a private address")
	rejectsWebhooks := flag.Bool("refuse-webhooks", false, "although the card offers push")
	rejectsCalls := flag.Bool("unauthenticated", false, "reject every call")
	flag.Parse()

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	url := "http://" + listener.Addr().String()

	// The in-memory store lists tasks only for an authenticated user.
	store := taskstore.NewInMemory(&taskstore.InMemoryStoreConfig{
		Authenticator: func(context.Context) (string, error) { return "user", nil },
	})
	options := []a2asrv.RequestHandlerOption{a2asrv.WithTaskStore(store)}
	if !*rejectsWebhooks {
		sender := push.NewHTTPPushSender(&push.HTTPSenderConfig{AllowPrivateNetworks: !*noSender})
		options = append(options, a2asrv.WithPushNotifications(push.NewInMemoryStore(), sender))
	}
	if *rejectsCalls {
		options = append(options, a2asrv.WithCallInterceptors(rejectAllCalls{}))
	}
	agent := &executor{runs: []map[string]string{}, questionCounts: map[a2a.TaskID]int{}}
	handler := a2asrv.NewHandler(agent, options...)

	protocol, transport := a2a.TransportProtocolJSONRPC, a2asrv.NewJSONRPCHandler(handler)
	if *binding == "rest" {
		protocol, transport = a2a.TransportProtocolHTTPJSON, a2asrv.NewRESTHandler(handler)
	}
	mux := http.NewServeMux()
	mux.Handle("/", transport)
	mux.Handle(a2asrv.WellKnownAgentCardPath, a2asrv.NewStaticAgentCardHandler(&a2a.AgentCard{
		Name:                "go",
		SupportedInterfaces: []*a2a.AgentInterface{a2a.NewAgentInterface(url, protocol)},
		Capabilities:        a2a.AgentCapabilities{Streaming: true, PushNotifications: true},
	}))
	mux.HandleFunc("/received", agent.listRuns)
	mux.HandleFunc("/errors", func(writer http.ResponseWriter, _ *http.Request) {
		writeJSON(writer, slices.Sorted(maps.Keys(sdkErrors)))
	})

	go func() { log.Fatal(http.Serve(listener, mux)) }()
	fmt.Println(url)
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil { // Exit when stdin closes.
		log.Fatal(err)
	}
}
