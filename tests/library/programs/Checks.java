import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.Arrays;
import java.util.List;
import java.util.Objects;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.function.BiConsumer;
import pocketgraph.DataType;
import pocketgraph.Model;
import pocketgraph.ModelException;
import pocketgraph.Picture;
import pocketgraph.Session;
import pocketgraph.Tensor;
import pocketgraph.TensorInfo;

/** Checks DESCRIPTOR LENGTH SCORE ...: run by test_java.py in the folder of its models. The scores are for white. */
public final class Checks {
    private static final String CLASSIFIER = "classifier-🐝.pocket";
    private static final Tensor STEP = Tensor.of(new float[] {1, 2}, 2);
    private static double[] whiteScores;

    public static void main(String[] arguments) throws Exception {
        whiteScores = Arrays.stream(arguments).skip(2).mapToDouble(Double::parseDouble).toArray();
        everySourceOpens(Integer.parseInt(arguments[0]), Long.parseLong(arguments[1]));
        descriptions();
        stateAndEntries();
        freeSizesAndReusedOutputs();
        sizesFromData();
        callersBuffers();
        failures();
        useAfterClose();
        anEndlessRunStops((session, thread) -> session.cancel(), true);
        anEndlessRunStops((session, thread) -> thread.interrupt(), true);
        anEndlessRunStops((session, thread) -> session.close(), false);
        System.out.println("passed");
    }

    private static void everySourceOpens(int descriptor, long length) throws Exception {
        classifiesWhite(Model.open(CLASSIFIER));
        classifiesWhite(Model.open(descriptor, 3, length));
        byte[] content = Files.readAllBytes(Paths.get("app.apk"));
        classifiesWhite(Model.open(ByteBuffer.allocateDirect(content.length).put(content).position(3)));
    }

    private static void classifiesWhite(Model model) {
        ByteBuffer pixels = ByteBuffer.allocateDirect(20 * 128);
        while (pixels.hasRemaining()) pixels.put((byte) 255);
        refused(IllegalArgumentException.class, "rewind", () -> Picture.rgba(pixels, 30, 20, 128));
        Tensor image = model.preprocess(Picture.rgba(pixels.rewind(), 30, 20, 128));
        equal("FLOAT32[1, 3, 8, 8]", image.toString());
        Session.Options options = new Session.Options();
        options.threads = 2;
        options.kernelSet = "portable";
        try (Session session = model.openSession(options)) {
            model.close();
            System.gc();
            equal("portable", session.getKernelSet());
            float[] scores = session.run(image).get(0).toFloatArray();
            equal(whiteScores.length, scores.length);
            for (int i = 0; i < scores.length; i++) equal(true, Math.abs(scores[i] - whiteScores[i]) < 1e-4);
        }
    }

    private static void descriptions() {
        try (Model model = Model.open(CLASSIFIER)) {
            equal(List.of("ant", "🐝", "猫"), model.getLabels().subList(0, 3));
            equal(503, model.getLabels().size());
            equal(List.of("語彙🐝"), model.getAttachmentNames());
            equal(new byte[] {'a', 0, 'b'}, model.readAttachment("語彙🐝"));
            equal("", model.getPlannedFor());
        }
        try (Model model = Model.open("embedder.pocket")) {
            TensorInfo ids = model.getInputs().get(0);
            equal("ids", ids.getName());
            equal(DataType.INT64, ids.getType());
            equal(Arrays.asList(null, "tokens"), ids.getSizeNames());
            equal(new long[] {1, -1}, ids.getShape());
            equal(new long[] {1, 1}, ids.getLeast());
            equal(new long[] {1, 32}, ids.getMost());
        }
        try (Model model = Model.open("bytes.pocket")) {
            equal(0.25f, model.getOutputs().get(0).getScale());
            equal(7, model.getOutputs().get(0).getZeroPoint());
        }
    }

    private static void stateAndEntries() {
        try (Model model = Model.open("counter.pocket"); Session session = model.openSession()) {
            equal("twice", model.getEntry("read").getOutputs().get(0).getName());
            equal(new float[] {11, 22}, session.run(STEP).get(0).toFloatArray());
            equal(new float[] {22, 44}, session.run("read").get(0).toFloatArray());
            session.reset();
            session.cancel(); // Nothing is running, so it does nothing.
            equal(new float[] {20, 40}, session.run("read").get(0).toFloatArray());
        }
    }

    private static void sizesFromData() {
        Session.Options options = new Session.Options();
        options.seed = 7;
        Tensor x = Tensor.of(new float[] {1, -2, 3, 0, 0, 4}, 6);
        try (Model model = Model.open("selector.pocket"); Session session = model.openSession(options)) {
            List<Tensor> first = session.run(x);
            equal("FLOAT32[3]", first.get(0).toString());
            equal(new float[] {8}, first.get(1).toFloatArray());
            equal("FLOAT32[0]", session.run(Tensor.of(new float[6], 6)).get(0).toString());
            session.reset();
            equal(first.get(0).toFloatArray(), session.run(x).get(0).toFloatArray());
            refused(IllegalArgumentException.class, "depend on the data", () -> session.prepare(x));
        }
    }

    private static void freeSizesAndReusedOutputs() {
        try (Model model = Model.open("encoder.pocket"); Session session = model.openSession()) {
            Tensor three = Tensor.of(new long[] {1, 0, 1}, 1, 3), two = Tensor.of(new long[] {1, 1}, 1, 2);
            List<Tensor> outputs = session.prepare(three, three);
            equal("[FLOAT32[1, 3, 16], INT64[1, 1]]", outputs.toString());
            session.runInto(outputs, three, three);
            equal(new long[] {2}, outputs.get(1).toLongArray());
            refused(IllegalArgumentException.class, "FLOAT32[1, 2, 16]", () -> session.runInto(outputs, two, two));
        }
    }

    private static void callersBuffers() {
        try (Model model = Model.open("counter.pocket"); Session session = model.openSession()) {
            ByteBuffer memory = ByteBuffer.allocateDirect(32);
            refused(IllegalArgumentException.class, "nativeOrder", () -> Tensor.wrap(memory, DataType.FLOAT32, 2));
            Tensor output = Tensor.wrap(memory.order(ByteOrder.nativeOrder()).position(8), DataType.FLOAT32, 2);
            session.runInto(List.of(output), STEP);
            equal(22f, memory.getFloat(12));

            Tensor misaligned = Tensor.wrap(memory.position(1), DataType.FLOAT32, 2);
            refused(ModelException.class, "\"x\"", () -> session.run(misaligned));
            ByteBuffer readOnly = memory.position(0).asReadOnlyBuffer().order(ByteOrder.nativeOrder());
            List<Tensor> unwritable = List.of(Tensor.wrap(readOnly, DataType.FLOAT32, 2));
            refused(IllegalArgumentException.class, "writable", () -> session.runInto(unwritable, STEP));
            refused(IllegalArgumentException.class, "1 output(s)", () -> session.runInto(List.of(), STEP));
        }
        refused(IllegalArgumentException.class, "allocateDirect", () -> Model.open(ByteBuffer.allocate(8)));
        refused(IllegalArgumentException.class, "3 elements", () -> Tensor.of(new int[3], 2));
        refused(IllegalArgumentException.class, "free size", () -> Tensor.allocate(DataType.INT8, 1, -1));
        refused(IllegalArgumentException.class, "2 GiB", () -> Tensor.allocate(DataType.INT8, 1L << 32, 1L << 32));
        refused(IllegalArgumentException.class, "12 axes", () -> Tensor.allocate(DataType.INT8, new long[13]));
        refused(IllegalStateException.class, "FLOAT32", STEP::toIntArray);
    }

    private static void failures() {
        ModelException absent = refused(ModelException.class, "no-🐝", () -> Model.open("no-🐝"));
        equal(ModelException.Status.CANNOT_READ, absent.getStatus());
        refused(IllegalArgumentException.class, "NUL", () -> Model.open("counter.pocket\0"));
        try (Model model = Model.open("embedder.pocket"); Session session = model.openSession()) {
            Tensor outside = Tensor.of(new long[] {10}, 1, 1);
            ModelException badIndex = refused(ModelException.class, "index", () -> session.run(outside));
            equal(ModelException.Status.BAD_DATA, badIndex.getStatus());
            refused(ModelException.class, "\"ids\"", () -> session.run(STEP));
            refused(ModelException.class, "", () -> session.run());
            refused(IllegalArgumentException.class, "choose from main", () -> session.run("other"));
            refused(NullPointerException.class, "", () -> session.run((Tensor) null));
            Session.Options options = new Session.Options();
            options.kernelSet = "mmx";
            refused(ModelException.class, "mmx", () -> model.openSession(options));
        }
    }

    private static void useAfterClose() {
        Model model = Model.open(CLASSIFIER);
        Session session = model.openSession();
        for (int i = 0; i < 2; i++) {
            session.close();
            model.close();
        }
        session.cancel();
        equal("ant", model.getLabels().get(0));
        Runnable[] calls = {
            () -> session.run(STEP),
            session::reset,
            session::getKernelSet,
            model::openSession,
            () -> model.readAttachment("語彙🐝"),
            () -> model.preprocess(Picture.rgb(ByteBuffer.allocateDirect(3), 1, 1, 3)),
        };
        for (Runnable call : calls) refused(IllegalStateException.class, "closed", call);
    }

    /** From 0, Collatz's sequence never reaches 1. */
    private static void anEndlessRunStops(BiConsumer<Session, Thread> stop, boolean staysOpen) throws Exception {
        Model.Options options = new Model.Options();
        options.maxLoopTrips = Long.MAX_VALUE;
        try (Model model = Model.open("collatz.pocket", options); Session session = model.openSession()) {
            CompletableFuture<Throwable> outcome = new CompletableFuture<>();
            Thread thread = new Thread(() -> session.run(Tensor.of(new int[] {0})));
            thread.setUncaughtExceptionHandler((ended, thrown) -> outcome.complete(thrown));
            thread.start();
            while (!isInNativeRun(thread)) Thread.sleep(1);
            stop.accept(session, thread);
            equal(CancellationException.class, outcome.get().getClass());
            if (staysOpen) equal(new int[] {111}, session.run(Tensor.of(new int[] {27})).get(0).toIntArray());
        }
    }

    private static boolean isInNativeRun(Thread thread) {
        return Arrays.stream(thread.getStackTrace())
                .anyMatch(at -> at.isNativeMethod() && at.getMethodName().equals("run"));
    }

    private static void equal(Object expected, Object found) {
        Object[] both = {expected, found};
        if (!Objects.deepEquals(expected, found)) throw new AssertionError(Arrays.deepToString(both));
    }

    private static <T extends Throwable> T refused(Class<T> kind, String words, Runnable call) {
        try {
            call.run();
        } catch (Throwable thrown) {
            if (!kind.isInstance(thrown) || !String.valueOf(thrown.getMessage()).contains(words)) throw thrown;
            return kind.cast(thrown);
        }
        throw new AssertionError("no " + kind.getSimpleName() + " with " + words);
    }
}
