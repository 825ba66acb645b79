import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.concurrent.CancellationException;
import pocketgraph.Model;
import pocketgraph.ModelException;
import pocketgraph.TextGenerator;

/** Writes a chat's answer and a completion to files, and prints how each misuse ends. */
public final class Chat {
    private static void save(TextGenerator generator, String name) throws Exception {
        StringBuilder text = new StringBuilder();
        String piece;
        for (int i = 0; i < 20 && (piece = generator.next()) != null; i++) text.append(piece);
        Files.write(Paths.get(name), text.toString().getBytes(StandardCharsets.UTF_8));
    }

    public static void main(String[] arguments) throws Exception {
        TextGenerator.Options options = new TextGenerator.Options();
        options.system = "Be kind.";
        TextGenerator generator;
        try (Model model = Model.open(arguments[0])) {
            generator = model.openTextGenerator(options);
        }
        try {
            generator.chat(new String(new char[400]).replace('\0', '1'));
        } catch (ModelException full) {
            System.out.println(full.getStatus());
        }
        Thread.currentThread().interrupt();
        try {
            generator.chat("Stopped");
        } catch (CancellationException stopped) {
            System.out.println(Thread.interrupted());
        }
        generator.chat("Hello, 世界 🐝");
        save(generator, "answer");
        generator.complete("Once");
        save(generator, "completion");
        generator.close();
        try {
            generator.next();
        } catch (IllegalStateException closed) {
            System.out.println(closed.getMessage());
        }
    }
}
