package agent;

import io.a2a.server.PublicAgentCard;
import io.a2a.server.agentexecution.AgentExecutor;
import io.a2a.server.agentexecution.RequestContext;
import io.a2a.server.events.EventQueue;
import io.a2a.server.tasks.TaskUpdater;
import io.a2a.spec.AgentCapabilities;
import io.a2a.spec.AgentCard;
import io.a2a.spec.DataPart;
import io.a2a.spec.FilePart;
import io.a2a.spec.FileWithBytes;
import io.a2a.spec.JSONRPCError;
import io.a2a.spec.Message;
import io.a2a.spec.TextPart;
import io.quarkus.runtime.Quarkus;
import io.quarkus.vertx.http.HttpServerStart;
import io.vertx.ext.web.Router;
import jakarta.enterprise.context.ApplicationScoped;
import jakarta.enterprise.event.Observes;
import jakarta.enterprise.event.ObservesAsync;
import jakarta.enterprise.inject.Produces;
import java.io.IOException;
import java.io.OutputStream;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.Stream;

/** A scripted agent on a2a-java. The steps of a script are listed in tests/sdks/__init__.py. */
@ApplicationScoped
public class ScriptedAgent implements AgentExecutor {
  private static final String URL = "http://127.0.0.1:" + Integer.getInteger("quarkus.http.port");
  private static final List<String> ERROR_CODES =
      Stream.of(1, 2, 3, 4, 5, 6, 7, 600, 601, 602, 603, 700).map(n -> "" + (-32000 - n)).toList();

  private final List<Map<String, String>> runs = new CopyOnWriteArrayList<>();
  private final Map<String, Integer> questionCounts = new ConcurrentHashMap<>();

  @Produces
  @PublicAgentCard
  AgentCard buildCard() {
    boolean supportsPush = !Boolean.getBoolean("no-sender");
    return new AgentCard.Builder()
        .name("java")
        .description("Runs each message as a script.")
        .url(URL)
        .version("1.0.0")
        .protocolVersion("0.3.0")
        .capabilities(new AgentCapabilities(true, supportsPush, false, null))
        .defaultInputModes(List.of("text/plain"))
        .defaultOutputModes(List.of("text/plain"))
        .skills(List.of())
        .build();
  }

  void addRoutes(@Observes Router router) {
    router.get("/received").handler(request -> request.json(runs));
    router.get("/errors").handler(request -> request.json(ERROR_CODES));
  }

  void serveUntilInputCloses(@ObservesAsync HttpServerStart event) throws IOException {
    System.out.println(URL);
    System.in.transferTo(OutputStream.nullOutputStream());
    Quarkus.asyncExit();
  }

  @Override
  public void execute(RequestContext context, EventQueue queue) {
    String script = context.getUserInput("");
    String messageId = context.getMessage().getMessageId();
    runs.add(Map.of("messageId", messageId, "taskId", context.getTaskId(), "text", script));
    if (script.equals("hello")) {
      queue.enqueueEvent(buildMessage("Hello"));
      return;
    }
    var updater = new TaskUpdater(context, queue);
    if (context.getTask() == null && !script.startsWith("early")) {
      updater.submit();
    }
    for (String step : script.split(" ")) {
      runStep(updater, step);
    }
  }

  @Override
  public void cancel(RequestContext context, EventQueue queue) {
    new TaskUpdater(context, queue).cancel();
  }

  private void runStep(TaskUpdater updater, String step) {
    String[] fields = step.split(":");
    switch (fields[0]) {
      case "early", "hang" -> {
        // The task stays open when the executor returns.
      }
      case "pause" -> sleep(0.3);
      case "sleep" -> sleep(Double.parseDouble(fields[1]));
      case "work" -> updater.startWork();
      case "chunks" -> {
        updater.addArtifact(List.of(new TextPart("one ")), "report", null, null, false, false);
        updater.addArtifact(List.of(new TextPart("two ")), "report", null, null, true, false);
        updater.addArtifact(List.of(new TextPart("three")), "report", null, null, true, true);
      }
      case "data" -> {
        var data = new DataPart(Map.of("count", 3, "snake_key", "héllo"));
        updater.addArtifact(List.of(data, new FilePart(new FileWithBytes(null, "x.bin", "+/8A"))));
      }
      case "ask" -> {
        int count = questionCounts.merge(updater.getTaskId(), 1, Integer::sum);
        updater.requiresInput(buildMessage("Question " + count + "?"), true);
      }
      case "done" -> updater.complete(buildMessage("Done"));
      case "fail" -> updater.fail(buildMessage("It broke"));
      default -> {
        int code = fields.length > 1 ? Integer.parseInt(fields[1]) : -32603;
        throw new JSONRPCError(code, "the script raised an error", null);
      }
    }
  }

  private static Message buildMessage(String text) {
    return new Message.Builder().role(Message.Role.AGENT).parts(new TextPart(text)).build();
  }

  private static void sleep(double seconds) {
    try {
      Thread.sleep((long) (seconds * 1000));
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
    }
  }
}
