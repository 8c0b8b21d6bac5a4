// Answers the calls in calls.txt, as engines.py describes. The arguments are the policies' classes.
using System;
using System.Collections.Generic;
using System.Globalization;
using System.IO;
using System.Linq;
using System.Reflection;

static class Driver
{
    static float[] List(Queue<float> numbers)
    {
        int count = (int)numbers.Dequeue();
        return count < 0 ? null : Enumerable.Range(0, count).Select(_ => numbers.Dequeue()).ToArray();
    }

    static void Main(string[] classes)
    {
        CultureInfo.CurrentCulture = CultureInfo.InvariantCulture;
        var random = new Random(1);
        float[] memory = null;
        foreach (string name in classes) {
            Console.WriteLine("check " + Type.GetType(name + ", policies").GetMethod("Check").Invoke(null, null));
        }
        foreach (string line in File.ReadLines("calls.txt")) {
            var numbers = new Queue<float>(line.Split(' ').Select(float.Parse));
            Type policy = Type.GetType(classes[(int)numbers.Dequeue()] + ", policies");
            float reset = numbers.Dequeue(), temperature = numbers.Dequeue();
            if (reset > 0) memory = new float[(int)policy.GetField("MemorySize").GetValue(null)];
            if (reset < 0) memory = null;
            float[] observation = List(numbers);
            bool[] mask = List(numbers)?.Select(each => each > 0).ToArray();
            try {
                object action = temperature == 0
                    ? policy.GetMethod("Act").Invoke(null, new object[] { observation, mask, memory, null })
                    : policy.GetMethod("Sample").Invoke(
                        null, new object[] { observation, mask, memory, temperature, random, null });
                Console.WriteLine("action " + string.Join(" ", ((float[])action).Select(x => x.ToString("G9"))));
            } catch (TargetInvocationException error) {
                Console.WriteLine("error " + error.InnerException.Message);
            }
        }
    }
}
