//! A scripted agent on a2a-rs. The steps of a script are listed in ../../__init__.py.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use a2a::{A2AError, AgentCard, StreamResponse};
use a2a_server::{
    AgentExecutor, DefaultRequestHandler, ExecutorContext, HttpPushSender, HttpPushSenderConfig,
    InMemoryPushConfigStore, InMemoryTaskStore, StaticAgentCard, agent_card, jsonrpc, rest,
};
use axum::{Json, routing::get};
use futures::stream::{self, BoxStream, StreamExt};
use serde_json::{Value, from_value, json};

type Events = BoxStream<'static, Result<StreamResponse, A2AError>>;

const ERROR_CODES: [i32; 14] = [
    -32001, -32002, -32003, -32004, -32005, -32006, -32007, -32008, -32009, -32600, -32601, -32602,
    -32603, -32700,
];

#[derive(Clone, Default)]
struct Executor {
    runs: Arc<Mutex<Vec<Value>>>,
    question_counts: Arc<Mutex<HashMap<String, u32>>>,
}

fn build_event(context: &ExecutorContext, kind: &str, mut event: Value) -> StreamResponse {
    event[if kind == "task" { "id" } else { "taskId" }] = json!(context.task_id);
    event["contextId"] = json!(context.context_id);
    from_value(json!({ kind: event })).expect("the event is valid")
}

fn build_message(text: &str) -> Value {
    json!({"messageId": a2a::new_message_id(), "role": "ROLE_AGENT", "parts": [{"text": text}]})
}

fn build_status(context: &ExecutorContext, state: &str, text: Option<&str>) -> StreamResponse {
    let status =
        json!({"state": format!("TASK_STATE_{state}"), "message": text.map(build_message)});
    build_event(context, "statusUpdate", json!({ "status": status }))
}

impl Executor {
    async fn run_step(
        &self,
        context: &ExecutorContext,
        step: &str,
    ) -> Result<Vec<StreamResponse>, A2AError> {
        let (name, argument) = step.split_once(':').unwrap_or((step, ""));
        Ok(match name {
            "early" => vec![],
            "pause" | "sleep" => {
                let seconds = argument.parse().unwrap_or(0.3);
                tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
                vec![]
            }
            "work" => vec![build_status(context, "WORKING", None)],
            "chunks" => (["one ", "two ", "three"].iter().enumerate())
                .map(|(index, text)| {
                    let artifact = json!({"artifactId": "report", "parts": [{"text": text}]});
                    let chunk = json!({"artifact": artifact, "append": index > 0});
                    build_event(context, "artifactUpdate", chunk)
                })
                .collect(),
            "data" => {
                let parts = json!([{"data": {"count": 3, "snake_key": "héllo"}}, {"raw": "+/8A"}]);
                let chunk = json!({"artifact": {"artifactId": "data", "parts": parts}});
                vec![build_event(context, "artifactUpdate", chunk)]
            }
            "ask" => {
                let mut counts = self.question_counts.lock().unwrap();
                let count = counts.entry(context.task_id.clone()).or_default();
                *count += 1;
                let question = format!("Question {count}?");
                vec![build_status(context, "INPUT_REQUIRED", Some(&question))]
            }
            "done" => vec![build_status(context, "COMPLETED", Some("Done"))],
            "fail" => vec![build_status(context, "FAILED", Some("It broke"))],
            "hang" => std::future::pending().await,
            _ => {
                let code = argument.parse().unwrap_or(-32603);
                return Err(A2AError::new(code, "the script raised an error"));
            }
        })
    }
}

impl AgentExecutor for Executor {
    fn execute(&self, context: ExecutorContext) -> Events {
        let executor = self.clone();
        let message = context.message.clone().expect("a send has a message");
        let script = message.text().unwrap_or_default().to_owned();
        let run =
            json!({"messageId": message.message_id, "taskId": context.task_id, "text": script});
        self.runs.lock().unwrap().push(run);
        Box::pin(async_stream::try_stream! {
            if script == "hello" {
                yield from_value(json!({"message": build_message("Hello")})).expect("it is valid");
                return;
            }
            if message.task_id.is_none() && !script.starts_with("early") {
                let task = json!({"status": {"state": "TASK_STATE_SUBMITTED"}, "history": [message]});
                yield build_event(&context, "task", task);
            }
            for step in script.split_whitespace() {
                for event in executor.run_step(&context, step).await? {
                    yield event;
                }
            }
        })
    }

    fn cancel(&self, context: ExecutorContext) -> Events {
        stream::iter([Ok(build_status(&context, "CANCELED", None))]).boxed()
    }
}

/// Options: `--binding rest`; `--no-sender`, whose card offers no push; `--refuse-webhooks`,
/// although the card offers push; and `--validate-urls`, the SDK's default for its push sender.
#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let has_option = |option: &str| std::env::args().any(|argument| argument == option);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);

    let binding = if has_option("rest") {
        "HTTP+JSON"
    } else {
        "JSONRPC"
    };
    let card: AgentCard = from_value(json!({
        "name": "rust",
        "description": "Runs each message as a script.",
        "version": "1.0.0",
        "supportedInterfaces": [{"url": url, "protocolBinding": binding, "protocolVersion": "1.0"}],
        "capabilities": {"streaming": true, "pushNotifications": !has_option("--no-sender")},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [],
    }))?;

    let executor = Executor::default();
    let runs = executor.runs.clone();
    let mut handler = DefaultRequestHandler::new(executor, InMemoryTaskStore::new());
    if !has_option("--refuse-webhooks") {
        let sender = HttpPushSender::new(Some(HttpPushSenderConfig {
            validate_urls: has_option("--validate-urls"),
            ..Default::default()
        }));
        handler = handler.with_push_notifications(InMemoryPushConfigStore::new(), sender);
    }
    let routes = if has_option("rest") {
        rest::rest_router(Arc::new(handler))
    } else {
        jsonrpc::jsonrpc_router(Arc::new(handler))
    };
    let app = routes
        .merge(agent_card::agent_card_router(Arc::new(
            StaticAgentCard::new(card),
        )))
        .route(
            "/received",
            get(async move || Json(runs.lock().unwrap().clone())),
        )
        .route(
            "/errors",
            get(async || Json(ERROR_CODES.map(|code| code.to_string()))),
        );

    println!("{url}");
    tokio::spawn(axum::serve(listener, app).into_future());
    tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?; // Exit when stdin closes.
    Ok(())
}
